"""Follows the tutorial from top to bottom, and looks for each line that it shows."""

import os
import re
import subprocess
import sys

from absl.testing import absltest

from tests import helpers


def as_pattern(shown):
    return re.sub(r"[0-9]+(\\\.[0-9]+)?", "[0-9.]+", re.escape(shown))


class TutorialTest(helpers.TestCase):
    def shell(self, commands):
        """With TF_HOOKS_TUTORIAL_BIN, it uses the programs of another environment, such as one with only a wheel."""
        other = os.environ.get("TF_HOOKS_TUTORIAL_BIN")
        environment = {**os.environ, "PYTHONSAFEPATH": "", "PYTHONPATH": "" if other else str(helpers.ROOT)}
        environment["PATH"] = os.pathsep.join([other or os.path.dirname(sys.executable), os.environ["PATH"]])
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 200}
        return subprocess.run(["bash", "-c", commands], cwd=self.dir, env=environment, check=False, **options).stdout

    @helpers.long
    def test_it_works_as_written(self):
        output, losses = "", []
        for language, code in helpers.blocks((helpers.ROOT / "docs/tutorial.md").read_text(encoding="utf-8")):
            if language == "python":
                (self.dir / code.split()[1]).write_text(code)
            elif language == "sh":
                output = self.shell(code)
                losses += map(float, re.findall(r"Held-out loss: (.*)", output))
            else:
                self.assertRegex(output, "(?s:.*)".join(map(as_pattern, code.splitlines())))
        plain, killed, guarded, hung = losses
        self.assertEqual((killed, hung), (plain, plain))
        self.assertLess(guarded, 1.2 * plain)
        self.assertIn("4 faults", (self.dir / "report.html").read_text(encoding="utf-8"))


if __name__ == "__main__":
    absltest.main()
