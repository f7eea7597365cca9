load("@rules_python//python:defs.bzl", "py_library", "py_test")

# The folders of the library that each file uses. docs_test holds this table to the sources.
USES = {
    "checkpoints/any_job_test": "frontends frontends/any_keras",
    "checkpoints/changed_script_test": "checkpoints frontends frontends/any_keras stopping",
    "checkpoints/failures_test": "checkpoints core/api core/step evaluation frontends frontends/any_keras numerics stopping",
    "checkpoints/frozen_test": "checkpoints core/api frontends stopping warm_starting",
    "checkpoints/kills_test": "checkpoints core/api stopping",
    "checkpoints/parts": "checkpoints testing",
    "checkpoints/position_test": "checkpoints numerics stopping",
    "checkpoints/resume_test": "checkpoints frontends/any_keras stopping",
    "checkpoints/saver_test": "all",
    "checkpoints/state_test": "checkpoints evaluation numerics stopping warm_starting",
    "checkpoints/storage_test": "checkpoints core/api evaluation stopping warm_starting",
    "checkpoints/traffic_test": "checkpoints cluster evaluation jobs watching",
    "cli/cli_test": "cli cluster evaluation health jobs numerics testing",
    "cli/without_posix_test": "all",
    "cluster/gpus_test": "cli cluster",
    "cluster/hangs_test": "checkpoints cluster frontends/any_keras frontends/custom_loop testing",
    "cluster/multi_worker_test": "checkpoints cluster core/loop core/workers dumps evaluation frontends frontends/any_keras monitoring numerics stopping testing warm_starting",
    "cluster/run_config_test": "cluster testing",
    "conformance_test": "all",
    "core/alone_test": "core/api core/loop core/workers",
    "core/fetches_test": "core/step frontends/any_keras numerics testing",
    "core/iterators_test": "frontends frontends/any_keras stopping testing",
    "core/pacing_test": "checkpoints frontends numerics",
    "core/parts_test": "checkpoints cluster common core/api core/loop core/runtime core/state frontends frontends/any_keras stopping testing",
    "core/preview_test": "core/step dumps health testing",
    "core/private_names_test": "all",
    "defaults/pairing_test": "checkpoints frontends/any_keras warm_starting",
    "defaults/results_test": "cluster common core/step evaluation frontends frontends/any_keras frontends/custom_loop jobs testing watching",
    "defaults/saving_test": "checkpoints cluster common core/api evaluation frontends frontends/any_keras jobs monitoring stopping warm_starting watching",
    "docs_test": "all",
    "dumps/dumps_test": "dumps frontends/any_keras testing",
    "evaluation/evaluation_test": "checkpoints cluster common evaluation jobs stopping",
    "examples_test": "all",
    "failing_store": "",
    "frontends/fit_test": "checkpoints evaluation frontends frontends/any_keras numerics stopping testing",
    "frontends/loaded_test": "checkpoints cluster evaluation frontends jobs numerics stopping warm_starting",
    "frontends/loop_test": "checkpoints cluster core/step evaluation frontends frontends/custom_loop health jobs monitoring numerics stopping testing warm_starting",
    "frontends/tf_keras_test": "all",
    "health/health_test": "health",
    "helpers": "core/api core/loop core/state core/step frontends frontends/any_keras testing",
    "jobs/train_and_evaluate_test": "checkpoints cluster common evaluation jobs stopping testing",
    "monitoring/lost_writes_test": "cluster dumps evaluation frontends frontends/any_keras health monitoring numerics",
    "monitoring/monitoring_test": "checkpoints frontends/any_keras monitoring testing",
    "monitoring/tracker_test": "cluster common evaluation jobs monitoring testing",
    "numerics/diagnosis_test": "dumps numerics",
    "numerics/foresight_test": "core/step frontends frontends/keras_base numerics",
    "numerics/guard_test": "checkpoints dumps frontends frontends/any_keras health numerics stopping",
    "numerics/nan_hook_test": "frontends/any_keras numerics testing",
    "numerics/parts": "",
    "numerics/spikes_test": "checkpoints core/api core/step frontends frontends/any_keras frontends/custom_loop numerics stopping",
    "parity/callbacks_test": "",
    "parity/calls_test": "",
    "parity/dtypes_test": "",
    "parity/harness": "checkpoints frontends/keras_base health monitoring numerics testing warm_starting",
    "parity/layers_test": "",
    "parity/optimizers_test": "",
    "parity/steering_test": "checkpoints cluster evaluation frontends frontends/any_keras jobs monitoring numerics stopping testing",
    "parity/tf_keras_test": "",
    "resume/counting": "cluster frontends/any_keras",
    "resume/identity_test": "cluster core/data jobs warm_starting",
    "resume/parts": "checkpoints core/api frontends frontends/custom_loop stopping",
    "resume/random_test": "frontends frontends/custom_loop numerics testing",
    "resume/retraining_test": "checkpoints cluster evaluation frontends jobs stopping warm_starting",
    "resume/rows_test": "core/data frontends",
    "resume/several_fits_test": "checkpoints cluster evaluation jobs",
    "resume/soak_test": "checkpoints cluster frontends testing",
    "resume/tf_data_test": "",
    "resume/workers_test": "cluster testing",
    "stopping/early_test": "checkpoints cluster frontends frontends/any_keras stopping testing",
    "stopping/waiting_test": "cluster frontends/any_keras stopping testing",
    "testing/testing_test": "cluster testing",
    "tutorial_test": "all",
    "warm_starting/folders_test": "checkpoints cli warm_starting",
    "warm_starting/keras_layers_test": "warm_starting",
    "warm_starting/layouts_test": "checkpoints stopping warm_starting",
    "warm_starting/loading_test": "checkpoints frontends/any_keras stopping testing warm_starting",
    "warm_starting/order_test": "warm_starting",
    "warm_starting/parts": "",
    "warm_starting/prefix_test": "checkpoints stopping warm_starting",
    "warm_starting/sources_test": "checkpoints frontends/any_keras stopping warm_starting",
    "warm_starting/tf_keras_test": "checkpoints stopping warm_starting",
    "warm_starting/vocabularies_test": "checkpoints testing warm_starting",
    "watching/stalls_test": "checkpoints cluster common core/api evaluation frontends frontends/any_keras stopping testing watching",
    "watching/status_test": "checkpoints cli cluster common evaluation frontends/any_keras frontends/custom_loop jobs monitoring numerics stopping watching",
}

DEPS = {
    name: ["//:tf_hooks"] if folders == "all" else ["//tf_hooks/" + folder for folder in folders.split(" ") if folder]
    for name, folders in USES.items()
}

# What the tests of one folder share.
PARTS = {
    "checkpoints": [":checkpoints/parts"],
    "cluster": [":checkpoints/parts"],
    "numerics": [":numerics/parts"],
    "parity": [":parity/harness"],
    "resume": [
        ":resume/counting",
        ":resume/parts",
    ],
    "warm_starting": [":warm_starting/parts"],
}

py_library(
    name = "helpers",
    testonly = True,
    srcs = [
        "failing_store.py",
        "helpers.py",
    ] + glob(["**/__init__.py"]),
    data = glob(["data/**"]),
    imports = [".."],
    deps = depset(DEPS["helpers"] + DEPS["failing_store"]).to_list(),
)

[
    py_library(
        name = name,
        testonly = True,
        srcs = [name + ".py"],
        deps = [":helpers"] + DEPS[name],
    )
    for name in USES
    if "/" in name and not name.endswith("_test")
]

# One target per file, such as //tests:frontends/fit_test.
[
    py_test(
        name = name,
        size = "large",
        srcs = [name + ".py"],
        data = [
            "BUILD",
            "//:documents",
            "//tf_hooks:build_files",
        ] if USES[name] == "all" else [],
        legacy_create_init = False,
        deps = [":helpers"] + PARTS.get(name.partition("/")[0], []) + DEPS[name],
    )
    for name in USES
    if name.endswith("_test")
]
