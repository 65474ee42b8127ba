"""A pickle machine that calls nothing: where pickle would run code, it makes a tree node.

The standard unpickler cannot be used on untrusted input even with inert globals: it sizes its
memo by an index in the file, and hashes keys of any depth. This one is also several times faster
than torch's, because it takes a whole tensor's thirty opcodes in one step.
"""

import _compat_pickle
import io
import pickle
import pickletools
import re
import sys
from collections.abc import Callable
from typing import Any

from shardload._base.pausing import gc_paused
from shardload._types.tree import ORDERED_DICT, Call, Global

_PUT = rb"(?:q.|r....)"
_GET = rb"(h.|j....)"
_INT = rb"(?:K.|M..|J....|\x8a\x05.....)"
_INTS = rb"(\)|%b\x85|%b{2}\x86|%b{3}\x87|\(%b{4,64}t)%b?" % (_INT, _INT, _INT, _INT, _PUT)
# The arguments of _rebuild_tensor_v2 or _v3 and their REDUCE, once its globals are in the memo.
_TENSOR = re.compile(
    rb"\(\(%(get)b%(get)bX(.)\0\0\0(\d+)(q.|r....)(?:%(get)b|X(.)\0\0\0(cuda:\d+)%(put)b)(%(int)b)"
    rb"t%(put)bQ(%(int)b)%(ints)b%(ints)b([\x88\x89])%(get)b\)R%(put)b%(get)b?t%(put)bR(q.|r....)"
    % {b"get": _GET, b"put": _PUT, b"int": _INT, b"ints": _INTS},
    re.DOTALL,
)
_REBUILDS = {Global("torch._utils", f"_rebuild_tensor_v{n}") for n in (2, 3)}

_OPCODES = {ord(op.code): op for op in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_FROM_MARK = {"TUPLE": tuple, "LIST": list}
_PYTHON_2_TEXT = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_LITERALS = {
    *("INT", "BININT", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_LARGEST_KEY = 1000  # elements in a tuple that gets hashed


class Truncated(Exception):
    """The pickle goes on past the bytes at hand."""


class Contradiction(ValueError):
    """What a file says cannot all be true, so no reader could load it."""


class OutOfOpcodes(Exception):
    """The pickle has more opcodes than it was allowed."""


class _ShortcutMissed(Exception):
    """The pickle refers to a memo entry that the tensor shortcut did not keep."""


class Machine:
    """Malformed input raises ValueError, LookupError or TypeError. Subclasses know tensors."""

    def __init__(self, encoding: str, errors: str = "strict") -> None:
        self._encoding, self._errors = encoding, errors
        self.protocol = 0
        self.opcodes = 0  # in the last pickle, counting a tensor's as one
        self.globals: set[Global] = set()
        self.calls: list[Call] = []

    def persistent(self, key: Any) -> Any:
        raise ValueError("it has an unexpected persistent id")

    def another_like(self, model: tuple[str, Any], key: str) -> Any:
        """A tensor like `model`, a storage's key and a tensor, on a new storage; or None."""
        return None

    def reduce(self, func: Any, args: tuple[Any, ...]) -> Any:
        call = Call(func, args)
        if func == ORDERED_DICT:
            call.args, call.items = (), {}
            if args:  # Python 2 passed the items as a list of pairs
                [pairs] = args
                self._copied += len(_listed(pairs))
                if self._copied > self._size:  # one list, used again and again
                    raise ValueError("it has more items than bytes")
                self.set_items(call, [x for key, value in pairs for x in (key, value)])
        self.calls.append(call)
        return call

    @gc_paused()
    def run(self, data: bytes, start: int = 0, most_opcodes: int = sys.maxsize) -> tuple[Any, int]:
        """The tree of the pickle at `start`, and the position just after it."""
        made = len(self.calls)
        try:
            return self._run(data, start, most_opcodes, shortcut=True)
        except _ShortcutMissed:
            del self.calls[made:]
            return self._run(data, start, most_opcodes, shortcut=False)

    def _run(self, data: bytes, at: int, most_opcodes: int, *, shortcut: bool) -> tuple[Any, int]:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._numbers: dict[bytes, Any] = {}
        self._models: dict[tuple[Any, ...], tuple[str, Any]] = {}
        self._copied, self._size = 0, len(data)
        stack, memo, end, file = self._stack, self._memo, len(data), io.BytesIO(data)
        number, highest, skipped = int.from_bytes, -1, False
        for count in range(most_opcodes):
            if at >= end:
                raise Truncated
            code = data[at]
            # The commonest opcodes are spelled out for speed.
            if code == 0x72 or code == 0x71:  # LONG_BINPUT, BINPUT
                start, at = at + 1, at + (5 if code == 0x72 else 2)
                index = number(data[start:at], "little")
                if index > highest:
                    highest = index
                elif skipped and at <= end:
                    raise _ShortcutMissed
                memo[index] = stack[-1]
            elif code == 0x68 or code == 0x6A:  # BINGET, LONG_BINGET
                start, at = at + 1, at + (5 if code == 0x6A else 2)
                index = number(data[start:at], "little")
                if index in memo:
                    stack.append(memo[index])
                elif at <= end:
                    raise _ShortcutMissed if skipped else Contradiction("it refers to nothing")
            elif code == 0x58:  # BINUNICODE
                start = at + 5
                at = start + number(data[at + 1 : start], "little")
                if at <= end:
                    stack.append(data[start:at].decode("utf-8", "surrogatepass"))
            elif code == 0x28:  # MARK
                match = _TENSOR.match(data, at) if shortcut else None
                if match and (last := self._take_tensor(match.groups(), highest)):
                    at, highest, skipped = match.end(), last, True
                else:
                    self._marks.append(len(stack))
                    at += 1
            elif code == 0x4B:  # BININT1
                stack += data[at + 1 : at + 2]
                at += 2
            elif code == 0x5D or code == 0x7D:  # EMPTY_LIST, EMPTY_DICT
                stack.append([] if code == 0x5D else {})
                at += 1
            elif code == 0x2E:  # STOP
                self.opcodes = count
                return stack.pop(), at + 1
            else:
                if (op := _OPCODES.get(code)) is None:
                    raise ValueError(f"it has the unknown opcode {code:#x}")
                at, argument = at + 1, None
                if op.arg:
                    file.seek(at)
                    argument = _read_argument(op.arg.reader, file, end)
                    at = file.tell()
                if op.name in ("PUT", "MEMOIZE", "GET"):
                    if skipped:
                        raise _ShortcutMissed
                    shortcut = False
                self._step(op.name, argument)
        raise OutOfOpcodes

    def _take_tensor(self, groups: tuple[Any, ...], highest: int) -> int:
        """Push the tensor that `_TENSOR` matched. Returns its memo index, or 0 to decline."""
        key_size, key, key_put = groups[2:5]
        first, last = (
            int.from_bytes(key_put[1:], "little"),
            int.from_bytes(groups[-1][1:], "little"),
        )
        func = self._stack[-1]
        if not (type(func) is Global and highest < first < last and key_size[0] == len(key)):
            return 0
        # Most tensors differ from an earlier one only in their storage's key.
        key, form = key.decode(), (func.name, func.module, groups[:2], groups[5:-1])
        model = self._models.get(form)
        if (view := model and self.another_like(model, key)) is None:
            if func not in _REBUILDS or (view := self._decode_tensor(func, key, groups)) is None:
                return 0
            self._models[form] = key, view
        self._memo[first], self._memo[last] = key, view
        self._stack[-1] = view
        return last

    def _decode_tensor(self, func: Global, key: str, groups: tuple[Any, ...]) -> Any:
        tag, kind, _, _, _, place, cuda_size, cuda, *numbers, requires_grad, hooks, dtype, _ = (
            groups
        )

        def recall(get: bytes) -> Any:
            return self._memo[int.from_bytes(get[1:], "little")]

        try:
            if recall(hooks) != ORDERED_DICT or not (place or cuda_size[0] == len(cuda)):
                return None
            storage = recall(tag), recall(kind), key, recall(place) if place else cuda.decode()
            extra = (recall(dtype),) if dtype else ()
        except KeyError:
            return None
        numel, *layout = map(self._decode_numbers, numbers)
        arguments = self.persistent((*storage, numel)), *layout, requires_grad == b"\x88", None
        return self.reduce(func, (*arguments, *extra))

    def _decode_numbers(self, opcodes: bytes) -> Any:
        if opcodes not in self._numbers:
            # Safe: `_TENSOR` matched nothing but integer and tuple opcodes.
            self._numbers[opcodes] = pickle.loads(opcodes + b".")
        return self._numbers[opcodes]

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        if name in _LITERALS:
            stack.append(argument)
        elif name in _CONSTANTS:
            stack.append(_CONSTANTS[name])
        elif name in _FROM_MARK:
            stack.append(_FROM_MARK[name](self._pop_to_mark()))
        elif name in _PYTHON_2_TEXT:
            raw = argument.encode("latin-1")
            is_raw = self._encoding == "bytes"
            stack.append(raw if is_raw else raw.decode(self._encoding, self._errors))
        else:
            self._operate(name, argument)

    def _operate(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(int(name[-1]))))
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_to_mark()
                self.set_items(stack[-1], items)
            case "REDUCE":
                func, args = self._pop(2)
                stack.append(self.reduce(func, _arguments(args)))
            case "BINPERSID":
                stack.append(self.persistent(stack.pop()))
            case "APPEND" | "APPENDS":
                self._extend(self._pop(1) if name == "APPEND" else self._pop_to_mark())
            case "GLOBAL":
                stack.append(self._global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(self._global(*self._pop(2)))
            case "MEMOIZE" | "PUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "GET":
                stack.append(self._memo[argument])
            case "BUILD":
                state = stack.pop()
                _call(stack[-1]).states.append(state)
            case "NEWOBJ" | "NEWOBJ_EX":
                kwargs = dict(stack.pop().items()) if name == "NEWOBJ_EX" else None
                kind, args = self._pop(2)
                self.calls.append(Call(kind, _arguments(args), is_new=True, kwargs=kwargs))
                stack.append(self.calls[-1])
            case "OBJ":  # an old-style class of Python 2
                kind, *args = self._pop_to_mark()
                self.calls.append(Call(kind, tuple(args), is_new=not args))
                stack.append(self.calls[-1])
            case "DICT":
                items = self._pop_to_mark()
                stack.append({})
                self.set_items(stack[-1], items)
            case "EMPTY_SET":
                stack.append(set())
            case "ADDITEMS":
                items = self._pop_to_mark()
                set.update(stack[-1], map(hashable, items))
            case "FROZENSET":
                stack.append(frozenset(map(hashable, self._pop_to_mark())))
            case "POP" if self._marks and self._marks[-1] == len(stack):
                self._marks.pop()
            case "POP":
                if type(dropped := stack.pop()) is Call and stack and type(stack[-1]) is Call:
                    stack[-1].after.append(dropped)  # how dill and cloudpickle set state
            case "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO":
                self.protocol = max(self.protocol, argument)
            case "FRAME":
                pass
            case _:
                raise ValueError(f"it uses the opcode {name}, which torch.save does not write")

    def _pop(self, count: int) -> list[Any]:
        if len(self._stack) - (self._marks[-1] if self._marks else 0) < count:
            raise Contradiction("its stack runs empty")
        items = self._stack[-count:]
        del self._stack[-count:]
        return items

    def _pop_to_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str:
            raise ValueError("it names a global with something other than text")
        if self.protocol < 3:
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        found = Global("torch._tensor" if module == "torch.tensor" else module, name)
        self.globals.add(found)
        return found

    def set_items(self, target: Any, flat: list[Any]) -> None:
        if type(target) is not dict:
            if _call(target).items is None:
                target.items = {}
            target = target.items
        target.update(zip(map(hashable, flat[::2]), flat[1::2], strict=True))

    def _extend(self, items: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is not list:
            if _call(target).elements is None:
                target.elements = []
            target = target.elements
        target.extend(items)


def _read_argument(reader: Callable[[io.BytesIO], Any], file: io.BytesIO, end: int) -> Any:
    try:
        return reader(file)
    except ValueError:
        if file.tell() >= end:
            raise Truncated from None
        raise


def hashable(key: Any) -> Any:
    """`key`, unless hashing it would overflow the C stack or take exponential time."""
    if type(key) is tuple:
        pending, budget = [key], _LARGEST_KEY
        while pending:
            part = pending.pop()
            if (budget := budget - len(part) - 1) < 0:
                raise ValueError(f"it has a key of over {_LARGEST_KEY} elements")
            pending += (x for x in part if type(x) is tuple)
    return key


def _call(node: Any) -> Call:
    if type(node) is not Call:
        raise ValueError(f"it changes a {type(node).__name__} as if it were an object")
    return node


def _listed(node: Any) -> list[Any]:
    if type(node) not in (list, tuple):
        raise ValueError("it has an OrderedDict of something other than pairs")
    return node


def _arguments(node: Any) -> tuple[Any, ...]:
    if type(node) is not tuple:
        raise ValueError("it makes a call whose arguments are not a tuple")
    return node
