from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {name: [name] for name in settings["tracker_requirements"].split()}
extras |= {
    name: settings[f"{name}_requirements"].split()
    for name in ("dicom", "parquet", "heic", "lsun", "nifti", "lpips", "fid", "onnx", "diffusers", "transformers")
}
extras["dev"] = settings["dev_requirements"].split() + [package for extra in extras.values() for package in extra]
extras["bench"] = settings["bench_requirements"].split()

setup(
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    author=settings["author"],
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["dltoolkit", "dltoolkit.*"]),
    package_data={"dltoolkit": ["py.typed"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["dltoolkit=dltoolkit._modidx:d"],
    },
)
