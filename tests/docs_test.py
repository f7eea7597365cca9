"""Runs the examples in the manual and in the docstrings, and holds the project's files to one another."""

import ast
import os
import re
import runpy
import shlex
import sys
import unittest
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import ROOT
from tf_hooks.cli.main import main

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text):
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)


def sections():
    """Yields each page, and each entry of the API reference, that has code."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for part in text.split("\n### ") if page.name == "api.md" else [text]:
            if blocks(part):
                yield re.sub(r"\W", "_", part.split("\n")[0] if page.name == "api.md" else page.name), part


def readme_names():
    """Returns what the README's first example defines before it trains."""
    code = next(code for language, code in blocks(PAGES[0].read_text(encoding="utf-8")) if language == "python")
    names = {"os": os, "tf": tf, "keras": keras, "np": np, "tf_hooks": tf_hooks}
    exec(code.partition("\nmodel.fit")[0], names)
    return names


class ExamplesTest(helpers.TestCase):
    @parameterized.named_parameters(sections())
    def test_runs(self, text):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # One device, as on a machine where the test kit has not split the CPU.
        self.enter_context(absltest.mock.patch.object(tf_hooks, "make_strategy", tf.distribute.get_strategy))
        names = readme_names()
        if "import tf_keras" in text:
            helpers.tf_keras()
        for language, code in blocks(text):
            if language == "sh":
                self.run_commands(code)
            elif language == "text":
                continue
            elif code.startswith("# job.py"):
                (self.dir / "job.py").write_text(code)
            elif not code.startswith("# Needs "):
                self.assertEqual(language, "python")
                exec(code, names)
        if (self.dir / "job.py").exists():
            page = (self.dir / "report.html").read_text()
            self.assertRegex(
                page, r"1 numeric fault.*(?s:.*)Step 63: forward in normalize.*RealDiv.*<dd>16</dd>.*job.py:\d"
            )
        for case in (value for value in names.values() if isinstance(value, type) and hasattr(value, "make_hook")):
            result = unittest.TestResult()
            case("test_conforms_default_steps_per_execution_1").run(result)
            self.assertTrue(result.wasSuccessful(), result.errors + result.failures)

    def run_commands(self, code):
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[0] == "make":
                self.assertIn(words[1], ("demo", "test"))
            elif words[1] == "launch":
                helpers.python("-m", "tf_hooks", *(sys.executable if word == "python" else word for word in words[1:]))
            else:
                self.assertEqual(main(words[1:]), 0, words)


class ConsistencyTest(helpers.TestCase):
    def test_the_api_reference_is_current(self):
        rendered = runpy.run_path(str(ROOT / "tools/api_reference.py"))["render"]()
        self.assertEqual((ROOT / "docs/api.md").read_text(encoding="utf-8"), rendered, "Run make docs.")

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
                self.assertTrue((page.parent / target).exists() or "bazel_workspace" in target, (page.name, target))

    def test_type_checkers_see_the_names_that_are_exported(self):
        tree = ast.parse((ROOT / "tf_hooks/__init__.py").read_text())
        imports = [
            node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.module.startswith("tf_hooks.")
        ]
        homes = {alias.name: node.module.removeprefix("tf_hooks.") for node in imports for alias in node.names}
        self.assertEqual(homes, tf_hooks._HOMES)
        self.assertCountEqual(homes, tf_hooks.__all__)

    def test_each_folder_imports_what_its_build_file_says(self):
        builds = [build for build in (ROOT / "tf_hooks").rglob("BUILD") if build.parent.name != "tf_hooks"]
        folders = {".".join(build.parent.relative_to(ROOT).parts) for build in builds}
        self.assertGreater(len(folders), 20)

        def folder_of(module):
            return max((folder for folder in folders if f"{module}.".startswith(f"{folder}.")), key=len)

        for build in builds:
            sources = [
                path
                for path in build.parent.rglob("*.py")
                if not (path.parent / "BUILD").exists() or path.parent == build.parent
            ]
            modules = re.findall(r"from (tf_hooks\.[\w.]+)", " ".join(path.read_text() for path in sources))
            own = ".".join(build.parent.relative_to(ROOT).parts)
            listed = {label.replace("/", ".") for label in re.findall(r'"//(tf_hooks/[\w/]+)"', build.read_text())}
            self.assertEqual(set(map(folder_of, modules)) - {own}, listed, build)


if __name__ == "__main__":
    absltest.main()
