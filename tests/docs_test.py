"""Runs the examples in the manual and in the docstrings, and holds the project's files to one another."""

import ast
import inspect
import os
import re
import shlex
import subprocess
import unittest
import warnings

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers, s3_server
from tests.helpers import ROOT, blocks
from tf_hooks.cli.main import main
from tf_hooks.common import exit_status

PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CHANGELOG", "CONTRIBUTING")),
    *sorted((ROOT / "docs").glob("*.md")),
]


def public():
    """Returns each exported class and function by its whole name."""
    modules = tf_hooks, tf_hooks.testing
    things = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    return {name: thing for name, thing in things.items() if callable(thing) and name.endswith(f".{thing.__name__}")}


def sections():
    """Yields each page, and each docstring, that has code. The tutorial has a test of its own."""
    texts = {page.name: page.read_text(encoding="utf-8") for page in PAGES if page.name != "tutorial.md"}
    texts.update({name: inspect.cleandoc(thing.__doc__) for name, thing in public().items()})
    for name, text in texts.items():
        if blocks(text) and (helpers.LONG or name in ("README.md", "recipes.md")):
            yield re.sub(r"\W", "_", name), text


def undocumented(function, text):
    """Returns the arguments, and the result, that a docstring does not explain."""
    signature = inspect.signature(function)
    lacking = [name for name in signature.parameters if not re.search(rf"(?m)^ +\**{name}: ", text)]
    if signature.return_annotation not in (None, "None", signature.empty) and not re.search(
        "Returns|`with` block", text
    ):
        lacking.append("its result")
    return [name for name in lacking if name != "self"]


def readme_names():
    """Returns what the README's first example defines before it trains."""
    code = next(code for language, code in blocks(PAGES[0].read_text(encoding="utf-8")) if language == "python")
    names = {"os": os, "tf": tf, "keras": keras, "np": np, "tf_hooks": tf_hooks}
    exec(code.partition("\nhooks =")[0], names)
    return names


class ExamplesTest(helpers.TestCase):
    @parameterized.named_parameters(sections())
    def test_runs(self, text):
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.dir)
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        # One device, as on a machine where the test kit has not split the CPU.
        self.enter_context(
            absltest.mock.patch.object(tf_hooks, "make_strategy", lambda *_: tf.distribute.get_strategy())
        )
        names = readme_names()
        if "import tf_keras" in text:
            helpers.tf_keras()
        if 'RunConfig("s3://my-bucket' in text:
            s3_server.started().files.mkdir("my-bucket")
        for language, code in blocks(text):
            if language == "sh":
                self.run_commands(code)
            elif language in ("text", "starlark", "yaml", "bash"):
                continue
            elif not code.startswith("# Needs "):
                self.assertEqual(language, "python")
                exec(code, names)
        for case in (value for value in names.values() if isinstance(value, type) and hasattr(value, "make_hook")):
            result = unittest.TestResult()
            case("test_conforms_default_steps_per_execution_1").run(result)
            self.assertTrue(result.wasSuccessful(), result.errors + result.failures)

    def run_commands(self, code):
        for words in (shlex.split(line, comments=True) for line in code.splitlines()):
            if words[0] == "make":
                self.assertIn(words[1], ("demo", "test"))
            elif words[0] in ("export", "bazel", "pip"):
                continue
            else:
                self.assertEqual(main(words[1:]), 0, words)


class SchedulersTest(helpers.TestCase):
    RESTARTED = [tf_hooks.RunConfig(tf_config={}).restart_exit_status, 143]

    def recipe(self, language):
        return dict(blocks((ROOT / "docs/recipes.md").read_text(encoding="utf-8")))[language]

    def test_the_job_for_kubernetes_has_our_exit_statuses(self):
        rules = re.findall(r"action: (\w+), onExitCodes: .* values: (\[.*?\])", self.recipe("yaml"))
        self.assertEqual(rules, [("FailJob", f"[{exit_status.RESTART_IS_FUTILE}]"), ("Ignore", str(self.RESTARTED))])

    def test_the_script_for_slurm_requeues_only_what_a_restart_helps(self):
        stand_ins = 'srun() { return $STATUS; }; scontrol() { echo "$@"; }\n'
        for status in (0, 1, exit_status.RESTART_IS_FUTILE, *self.RESTARTED):
            environment = {**os.environ, "STATUS": str(status), "SLURM_JOB_ID": "7"}
            command = ["bash", "-c", stand_ins + self.recipe("bash")]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
            self.assertEqual((done.returncode, done.stdout), (status, "requeue 7\n" * (status in self.RESTARTED)))


class ConsistencyTest(helpers.TestCase):
    def test_the_api_reference_lists_each_public_name(self):
        listed = re.findall(r"(?m)^::: (.*)", (ROOT / "docs/api.md").read_text(encoding="utf-8"))
        self.assertCountEqual(listed, public())

    def test_each_public_argument_and_result_is_explained(self):
        lacking = {}
        for name, thing in public().items():
            if not inspect.isclass(thing):
                lacking[name] = undocumented(thing, thing.__doc__)
                continue
            if inspect.isfunction(thing.__init__) and thing.__init__.__module__.startswith("tf_hooks."):
                lacking[name] = undocumented(thing.__init__, thing.__doc__)
            for attribute in dir(thing):
                method = getattr(thing, attribute)
                is_ours = inspect.isroutine(method) and (getattr(method, "__module__", "") or "").startswith(
                    "tf_hooks."
                )
                if is_ours and method.__doc__ and not attribute.startswith(("_", "on_epoch")):
                    lacking[f"{name}.{attribute}"] = undocumented(method, method.__doc__)
        self.assertEqual({name: parts for name, parts in lacking.items() if parts}, {})

    def test_the_page_of_symptoms_quotes_each_warning(self):
        page = (ROOT / "docs/symptoms.md").read_text(encoding="utf-8")
        quotes = [quote for row in re.findall(r"(?m)^\| (.*?) \|", page) for quote in re.findall(r"`(.+?)`", row)]
        texts, warned = [], []
        for path in (ROOT / "tf_hooks").rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Constant) and isinstance(node.value, str):
                    texts.append(node.value)
                elif isinstance(node, ast.Call) and ast.unparse(node.func) == "log.warn":
                    parts = [part.value for part in ast.walk(node.args[0]) if isinstance(part, ast.Constant)]
                    warned.append(" ".join(map(str, parts)))
        everything = "\n".join(texts)
        self.assertEqual([quote for quote in quotes if quote not in everything], [], "No message says this.")
        self.assertEqual([text for text in warned if text and not any(quote in text for quote in quotes)], [])

    def test_links_lead_somewhere(self):
        for page in PAGES:
            for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8")):
                self.assertTrue((page.parent / target).exists() or "bazel_workspace" in target, (page.name, target))


if __name__ == "__main__":
    absltest.main()
