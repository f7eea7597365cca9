"""A stand-in for Windows: a Python that lacks what only POSIX has."""

from absl.testing import absltest

from tests import helpers

SCRIPT = """
import importlib, os, pkgutil, signal, sys
import fasteners, h5py, keras, tensorflow

sys.modules.update(fcntl=None, resource=None, pwd=None, termios=None)
for name in ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGKILL", "pthread_sigmask"):
    delattr(signal, name)
for name in ("killpg", "setpgid", "getpgid", "fork", "nice", "getuid"):
    delattr(os, name)

import tf_hooks
for module in pkgutil.walk_packages(tf_hooks.__path__, "tf_hooks."):
    if not module.name.rpartition(".")[2].startswith("_"):
        importlib.import_module(module.name)
sys.exit(tf_hooks.cli.main.main(["launch", "--workers", "1", "--", sys.executable]))
"""


class WithoutPosixTest(helpers.TestCase):
    @helpers.long
    def test_all_imports_and_launch_says_what_it_needs(self):
        done = helpers.python("-c", SCRIPT, check=False)
        self.assertRegex(done.stderr, "tf-hooks launch: A local cluster needs POSIX")
        self.assertEqual(done.returncode, 2)


if __name__ == "__main__":
    absltest.main()
