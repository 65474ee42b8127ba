"""`save_pretrained` writes the folder that Transformers or PEFT would have written."""

import copy

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM
from transformers import core_model_loading as ops
from transformers.core_model_loading import ConversionOps, WeightConverter

import shardload
from shardload._hosts.transformers.saving import ModelSave
from shardload.transformers import from_pretrained, save_pretrained
from tests.support import adapters, pretrained, saved_models
from tests.support.saved_models import assert_same_folder, contents_of, save_from_threads
from tests.support.simulated import outcomes_of_ranks
from tests.support.upload import client_for

TYPES = "gpt2 nomic_bert t5 bart mixtral qwen2_moe qwen3_vl_moe deepseek_v3 gpt_oss llava vit jamba"


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "?": 1}, "?"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="{{ a }}")


@pytest.mark.parametrize(("seed", "model_type"), list(enumerate(TYPES.split())))
def test_the_folder_is_transformers_own(seed, model_type, tmp_path):
    saved_models.compare(model_type, seed, tmp_path)


@pytest.mark.minio
@pytest.mark.parametrize("name", ["llama", "tied", "mixtral"])
def test_from_fsdp2_to_minio_gives_transformers_loader_the_same_logits(
    name, ranks, minio, tmp_path
):
    def save(name, options, words):
        model = pretrained.built(name)
        for layer in model.model.layers:
            fully_shard(layer)
        if name != "tied":  # its class is then no longer Transformers'
            fully_shard(model.model)
        fully_shard(model)
        pretrained.logits(model)  # which leaves the root's parameters gathered
        where = {"uri": f"s3://bucket/{name}", "storage_options": options}
        report = save_pretrained(model, **where, tokenizer=words, max_shard_size="1MB")
        return report.bytes_written, pretrained.logits(model)

    model, client = pretrained.built(name), client_for(minio)
    (written, after), *_ = ranks(2).run(save, name, minio, tokenizer())
    (ours := tmp_path / "ours").mkdir()
    for found in client.list_objects_v2(Bucket="bucket", Prefix=f"{name}/")["Contents"]:
        body = client.get_object(Bucket="bucket", Key=found["Key"])["Body"]
        (ours / found["Key"].partition("/")[2]).write_bytes(body.read())
    want = pretrained.logits(model)
    assert pretrained.logits(AutoModelForCausalLM.from_pretrained(ours)).equal(want)
    torch.testing.assert_close(after, want)
    assert written == pretrained.size_of(ours)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="1MB")
    tokenizer().save_pretrained(tmp_path / "theirs")
    assert_same_folder(ours, tmp_path / "theirs")


@pytest.mark.parametrize("plan", [{"tp_size": 2}, {"tp_size": 2, "ep_size": 2}], ids=str)
def test_transformers_own_parallelism(plan, ranks, tmp_path):
    def save(folder, plan):
        plan = transformers.distributed.DistributedConfig(**plan)
        model = AutoModelForCausalLM.from_pretrained(folder / "first", distributed_config=plan)
        save_pretrained(model, folder / "ours")
        model.save_pretrained(folder / "theirs")

    pretrained.built("mixtral", num_local_experts=4).save_pretrained(tmp_path / "first")
    ranks(2).run(save, tmp_path, plan)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    weights = [contents_of(tmp_path / name)["model.safetensors"] for name in ("ours", "first")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_wrappers_leave_no_trace_and_one_rank_may_save_alone(ranks, tmp_path):
    def save(folder):
        model = pretrained.built("mixtral")
        first, second = model.model.layers
        model.model.layers[0] = torch.compile(first, backend="eager")
        model.model.layers[1] = checkpoint_wrapper(second)
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
        names = list(model.state_dict())
        with torch.inference_mode():
            report = save_pretrained(model, folder / "all")
        if dist.get_rank() == 1:
            save_pretrained(model, folder / "alone", group=False)
        assert names == list(model.state_dict())
        return report.bytes_written

    assert ranks(2).run(save, tmp_path)[0] == pretrained.size_of(tmp_path / "all")
    pretrained.built("mixtral").save_pretrained(tmp_path / "theirs")
    for name in ("all", "alone"):
        assert_same_folder(tmp_path / name, tmp_path / "theirs")


def test_a_rank_brings_only_views_of_its_own_parameters():
    model = saved_models.sharded(pretrained.built("mixtral"), 3, 1)
    own = [parameter.to_local() for parameter in model.parameters()]
    shares = ModelSave("", model).contents(None, None, False).shares
    blocks = [block for share in shares.values() for _, block in share.blocks]
    assert sum(block.nbytes for block in blocks) == sum(local.nbytes for local in own)
    memory = {local.untyped_storage().data_ptr() for local in own}
    assert {block.untyped_storage().data_ptr() for block in blocks} == memory


@pytest.mark.parametrize("seed", [0, 1])
def test_permutations_are_undone_on_shards(seed, tmp_path):
    model = adapters.base()
    parts = ["k_proj.weight", "v_proj.weight"]
    model._weight_conversions = [
        WeightConverter("rope.weight", "q_proj.weight", [ops.PermuteForRope()]),
        WeightConverter("kv.weight", parts, [ops.Interleave(), ops.Chunk()]),
        WeightConverter("up.weight", "up_proj.weight", [ops.Interleave(1), ops.Transpose()]),
        WeightConverter("down.weight", "down_proj.weight", [ops.Transpose(), ops.Interleave()]),
    ]
    model.save_pretrained(tmp_path / "theirs")
    save_from_threads(model, 3, seed, uri=tmp_path / "ours")
    assert (
        "model.layers.0.self_attn.kv.weight" in contents_of(tmp_path / "ours")["model.safetensors"]
    )
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


class Flip(ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        return {target_patterns[0]: next(iter(input_dict.values()))[0].flip(0)}

    @property
    def reverse_op(self):
        return self


def test_a_conversion_that_needs_a_whole_tensor_is_refused_only_if_it_is_sharded(tmp_path):
    model = adapters.base()
    model._weight_conversions = [WeightConverter("head.flipped", "lm_head.weight", [Flip()])]
    model.save_pretrained(tmp_path / "theirs")
    save_pretrained(model, tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")
    with pytest.raises(shardload.MismatchError, match=r"lm_head.*flip.*save_original_format"):
        save_from_threads(model, 2, uri=tmp_path / "own")
    assert not (tmp_path / "own").exists()
    save_from_threads(model, 2, uri=tmp_path / "own", save_original_format=False)
    found = AutoModelForCausalLM.from_pretrained(tmp_path / "own")
    assert adapters.logits(found).equal(adapters.logits(model))


def test_a_folder_is_replaced_whole_or_not_at_all(bucket, tmp_path_factory):
    old, new = adapters.base(1), adapters.base(2, "mixtral")
    where, folder = bucket.at("m"), bucket.folder / "m"
    bucket.put("m/notes.txt", b"not ours")
    save_pretrained(old, **where, max_shard_size=4000)
    before = contents_of(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_pretrained(new, **where)
    bucket.writes.fault = lambda r: (
        "deny" if (r.operation, r.key) == ("commit", "m/model.safetensors.index.json") else None
    )
    with pytest.raises(PermissionError):
        save_pretrained(new, **where, tokenizer=tokenizer(), overwrite=True)
    torch.testing.assert_close(
        *({k: v for k, v in c.items() if type(v) is dict} for c in (contents_of(folder), before))
    )
    assert list(contents_of(folder)) == list(before)
    assert contents_of(folder)["config.json"] == before["config.json"]

    bucket.writes.fault = lambda _: None
    for model, limit in ((new, "1GB"), (old, 3000)):
        save_pretrained(model, **where, overwrite=True, max_shard_size=limit)
        model.save_pretrained(theirs := tmp_path_factory.mktemp("theirs"), max_shard_size=limit)
        shards = len(list(theirs.glob("*.safetensors")))
        assert len(list(folder.glob("*.safetensors"))) == shards
        for name in "config.json", "generation_config.json":
            assert (folder / name).read_bytes() == (theirs / name).read_bytes()
        found = AutoModelForCausalLM.from_pretrained(folder)
        assert adapters.logits(found).equal(adapters.logits(model))
    assert (folder / "notes.txt").read_bytes() == b"not ours"
    reports = []
    from_pretrained(AutoModelForCausalLM, **where, on_report=reports.append)
    assert reports[0].checksum == "verified"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", ["lora", "dora", "modules_to_save", "embeddings", "prompt"])
def test_a_peft_model_is_saved_as_its_adapters(method, tmp_path):
    model = adapters.wrapped(adapters.base(), adapters.config_of(method), 1)
    if method == "lora":
        model.add_adapter("second", adapters.config_of("lora", r=3))
    for name in ("ours", "theirs"):
        adapters.base().save_pretrained(tmp_path / name)
        (tmp_path / name / "README.md").write_text("Written by hand.\n")
    model.save_pretrained(tmp_path / "theirs")
    if method == "prompt":  # PEFT runs its encoder
        save_pretrained(model, tmp_path / "ours", overwrite=True)
    else:
        save_from_threads(model, 2, uri=tmp_path / "ours", overwrite=True)
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_so_is_a_model_with_an_adapter_added(tmp_path):
    (model := adapters.base()).add_adapter(adapters.config_of("lora"))
    model.save_pretrained(tmp_path / "theirs")
    save_from_threads(model, 2, uri=tmp_path / "ours")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_quantized_model_keeps_its_codes_and_scales(bits, tmp_path):
    pretrained.built("llama", num_hidden_layers=1).save_pretrained(tmp_path / "first")
    settings = transformers.BitsAndBytesConfig(**{bits: True})
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "first", quantization_config=settings)
    save_pretrained(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_folder(tmp_path / "ours", tmp_path / "theirs")


def test_a_class_may_have_a_save_pretrained_of_its_own(tmp_path):
    class Noting(transformers.LlamaForCausalLM):
        def save_pretrained(self, folder, **options):
            super().save_pretrained(folder, **options)
            torch.save([1], f"{folder}/note.pt")

    save_from_threads(Noting(adapters.base().config), 2, uri=tmp_path)
    assert {"note.pt", "model.safetensors"} < set(contents_of(tmp_path))


def test_what_would_give_a_wrong_model_is_refused(tmp_path):
    model = adapters.base()
    stages = [copy.deepcopy(model), model]
    del stages[0].model.layers[0]
    for error in outcomes_of_ranks(
        2, lambda g: save_pretrained(stages[g.rank()], tmp_path, group=g)
    ):
        assert isinstance(error, shardload.MismatchError) and "rank 0 lacks" in str(error)
    with pytest.raises(shardload.MismatchError, match="meta device"):
        save_pretrained(adapters.base(device="meta"), tmp_path)
    with pytest.raises(TypeError, match="not a Linear"):
        save_pretrained(model.lm_head, tmp_path)
    model.lm_head.weight.ds_id = 0
    with pytest.raises(shardload.MismatchError, match=r"lm_head.*ZeRO-3"):
        save_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())
