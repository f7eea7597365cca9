"""A new folder on each kind of storage."""

import builtins
import errno
import os
import uuid
from unittest import mock

from tests import s3_server
from tf_hooks.storage import files

KINDS = ("disk", "mount", "memory", "s3", "ram", "file server")


def folder_on(kind, case):
    if kind == "mount":
        mount(case, str(case.dir))
    if kind == "s3":
        return f"{s3_server.started().new_bucket()}/run"
    scheme = {"memory": "memory:/", "ram": "ram:/", "file server": "local://"}.get(kind, "")
    return f"{scheme}{case.dir}/{uuid.uuid4().hex[:8]}"


def mount(case, root):
    """Under `root`, as in Mountpoint for S3, a file cannot be renamed, linked, appended to or overwritten."""

    def refusing(call):
        def refuse(source, *arguments, **options):
            if str(source).startswith(root):
                raise OSError(errno.ENOSYS, "Function not implemented")
            return call(source, *arguments, **options)

        return refuse

    def opening(path, mode="r", *arguments, real=open, **options):
        if str(path).startswith(root) and set(mode) & set("wa+") and os.path.exists(path):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return real(path, mode, *arguments, **options)

    for name in ("rename", "replace", "link"):
        case.enter_context(mock.patch.object(os, name, refusing(getattr(os, name))))
    case.enter_context(mock.patch.object(builtins, "open", opening))


def contents(folder):
    return {name: files.read(files.join(folder, name)) for name in files.sizes_under(folder)}


def restore(folder, saved):
    for name, content in saved.items():
        files.make_folder(os.path.dirname(files.join(folder, name)))
        files.write(files.join(folder, name), content)
