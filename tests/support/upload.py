"""Uploads with botocore, which computes S3's checksums as it does for any AWS user."""

import botocore.session

# The first is the least that S3 allows, and then some, so that parts end inside an element.
_FIRST_PART_BYTES = (5 << 20) + 3


def client_for(options):
    return botocore.session.get_session().create_client(
        "s3",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
        **options["client_kwargs"],
    )


def upload(client, key, data, algorithm, how):
    """`how` is "one part", or the checksum type of a multipart upload."""
    where, field = {"Bucket": "bucket", "Key": key}, f"Checksum{algorithm}"
    if how == "one part":
        client.put_object(**where, Body=data, ChecksumAlgorithm=algorithm)
        return
    begun = client.create_multipart_upload(**where, ChecksumAlgorithm=algorithm, ChecksumType=how)
    where["UploadId"], parts = begun["UploadId"], []
    for number, body in enumerate(
        filter(None, [data[:_FIRST_PART_BYTES], data[_FIRST_PART_BYTES:]]), 1
    ):
        sent = client.upload_part(
            **where, PartNumber=number, Body=body, ChecksumAlgorithm=algorithm
        )
        parts.append({"PartNumber": number, "ETag": sent["ETag"], field: sent[field]})
    client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts}, ChecksumType=how)
