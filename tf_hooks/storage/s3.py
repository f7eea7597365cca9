"""S3 through s3fs, with fewer requests than its general methods make, and with S3's own error codes."""

from __future__ import annotations

import contextlib
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import botocore.exceptions
import fsspec

from tf_hooks.storage import urls
from tf_hooks.storage.backend import FileInfo, RefusedError
from tf_hooks.storage.fsspec_storage import FsspecStorage

_REFUSALS = ("NoSuchBucket", "InvalidBucketName", "ExpiredToken", "InvalidToken", "AuthorizationHeaderMalformed")
_REFUSED_BY_THE_CLIENT = (
    botocore.exceptions.NoCredentialsError,
    botocore.exceptions.ParamValidationError,
    botocore.exceptions.PartialCredentialsError,
    botocore.exceptions.ProfileNotFound,
)
# A store without conditional writes gives the last. The caller then does as it would after a conflict.
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NotImplemented")
_KEYS_PER_DELETE = 1000
_LARGEST_COPY = 5 * 2**30


def _response_of(error: Exception) -> dict[str, Any]:
    return getattr(error, "response", None) or getattr(error.__cause__, "response", None) or {}


class S3Storage(FsspecStorage):
    def _options(self) -> dict[str, Any]:
        # Three layers would each retry, and take minutes to report a store that is down.
        settings = fsspec.config.conf.get(self._scheme, {}).get("config_kwargs", {})
        options = {"use_listings_cache": False, "config_kwargs": {"retries": {"total_max_attempts": 1}, **settings}}
        key, _, secret = urls.user_of(self._url).partition(":")
        return {**options, "key": urllib.parse.unquote(key), "secret": urllib.parse.unquote(secret)} if key else options

    def _address(self, path: str) -> str:
        return path.partition("://")[2].rstrip("/")

    def _call(self, method: str, path: str, key_name: str = "Key", **arguments: object) -> Any:
        bucket, _, key = self._address(path).partition("/")
        if key_name:
            arguments[key_name] = key
        with self._as_os_errors():
            return self._fs.call_s3(method, Bucket=bucket, **arguments)

    def _kind_of(self, error: Exception) -> type[OSError]:
        code = _response_of(error).get("Error", {}).get("Code")
        if code in _REFUSALS or isinstance(error, _REFUSED_BY_THE_CLIENT):
            return RefusedError
        return FileExistsError if code in _CONFLICTS else super()._kind_of(error)

    def _status_of(self, error: Exception) -> int | None:
        status: int | None = _response_of(error).get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status

    def _listing(self, folder: str, **arguments: str) -> Iterator[tuple[str, int]]:
        key = self._address(folder).partition("/")[2]
        prefix = key and key + "/"
        while True:
            page = self._call("list_objects_v2", folder, "", Prefix=prefix, **arguments)
            found = [(one["Key"], one["Size"]) for one in page.get("Contents", ())]
            found += [(one["Prefix"].rstrip("/"), 0) for one in page.get("CommonPrefixes", ())]
            # A console marks a folder with an empty file of its name.
            yield from ((name[len(prefix) :], size) for name, size in found if not f"{name}/".endswith("//"))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def entries(self, folder: str) -> list[str]:
        return [name for name, _ in self._listing(folder, Delimiter="/") if name]

    def files_under(self, folder: str) -> Iterator[tuple[str, int]]:
        return self._listing(folder)

    def copy(self, source: str, target: str, size: int) -> FileInfo:
        if size > _LARGEST_COPY:
            return super().copy(source, target, size)
        bucket, _, key = self._address(source).partition("/")
        result = self._call("copy_object", target, CopySource={"Bucket": bucket, "Key": key})["CopyObjectResult"]
        return self._described({"type": "file", "size": size, "ETag": result["ETag"]})

    def remove(self, paths: Sequence[str]) -> None:
        keys = [{"Key": self._address(path).partition("/")[2]} for path in paths]
        for start in range(0, len(keys), _KEYS_PER_DELETE):
            chosen = {"Objects": keys[start : start + _KEYS_PER_DELETE], "Quiet": True}
            for failure in self._call("delete_objects", paths[0], "", Delete=chosen).get("Errors", ()):
                if failure["Code"] != "NoSuchKey":
                    raise (RefusedError if failure["Code"] == "AccessDenied" else OSError)(failure["Code"])

    def abort_uploads(self, path: str) -> None:
        # A key may lack the right to these calls.
        with contextlib.suppress(RefusedError, FileNotFoundError, FileExistsError):
            key = self._address(path).partition("/")[2]
            for upload in self._call("list_multipart_uploads", path, "Prefix").get("Uploads", ()):
                if upload["Key"] == key:
                    self._call("abort_multipart_upload", path, UploadId=upload["UploadId"])
