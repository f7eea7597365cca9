"""Packaging."""

import pathlib
import re

import setuptools

HERE = pathlib.Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "tf_hooks/__init__.py").read_text())[0]

setuptools.setup(
    name="tf_hooks",
    version=VERSION,
    description="Estimator's hooks for Keras: roles, exact stops, safe checkpoints, warm starts, numeric checks",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=setuptools.find_packages(include=["tf_hooks", "tf_hooks.*"]),
    package_data={"tf_hooks": ["py.typed", "__init__.pyi", "cli/report.html"]},
    python_requires=">=3.10",
    # TensorFlow comes under several names that install the same files, and pip cannot ask for "any of these".
    # So it is an extra, and whichever one is installed is left alone.
    install_requires=[
        "keras>=3.10,<3.17",
        "absl-py",
        "fasteners>=0.19",
        "h5py",
        "jinja2>=3",
        "lazy_loader>=0.4",
        "matplotlib>=3.6",
        "numpy<2.6",  # TensorFlow 2.22 cannot be imported beside 2.6.
    ],
    extras_require={
        "cpu": [
            "tensorflow-cpu>=2.18,<2.23; platform_machine in 'x86_64 AMD64'",
            "tensorflow>=2.18,<2.23; platform_machine not in 'x86_64 AMD64'",
        ],
        "tensorflow": ["tensorflow>=2.18,<2.23"],
        "gpu": ["tensorflow[and-cuda]>=2.18,<2.23"],
        "tf-keras": ["tf_keras>=2.18,<2.23"],
        "s3": ["s3fs>=2024.12"],
        "examples": ["scikit-learn", "huggingface_hub", "safetensors"],
        "test": [
            "pytest",
            "pytest-xdist",
            "pytest-timeout",
            "hypothesis",
            "keras-tuner",
            "moto[server]>=5.1",
            "s3fs>=2024.12",
            "pandas",
            "scikit-learn",
            "tensorboard",
            "safetensors",
        ],
        "docs": ["mkdocs<2", "mkdocs-material", "mkdocstrings[python]"],
        "lint": ["ruff", "mypy", "import-linter>=2.18"],
    },
    entry_points={"console_scripts": ["tf-hooks = tf_hooks.cli.main:main"]},
)
