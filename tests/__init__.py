import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# No test may reach Amazon or a metadata address. Until `s3_server` has been started, s3:// leads to a closed port.
if not os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://127.0.0.1:"):
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        del os.environ[name]
    os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", FSSPEC_S3_ENDPOINT_URL="http://127.0.0.1:9")
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="AKIAMADEUPFORTESTS00",
    AWS_SECRET_ACCESS_KEY="made/up+secret+for+these+tests",
    AWS_DEFAULT_REGION="us-east-1",
    no_proxy="127.0.0.1",
)
