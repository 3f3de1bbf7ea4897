"""Stand-ins for the two calls that we make to ``google.colab``. They touch only given folders."""

import shutil
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

ASKED: list[str] = []  #: What the reader has been offered.


def modules(drive, downloads):
    """What to add to ``sys.modules``. With no ``drive`` folder, the reader declines to mount it."""

    def mount(point):
        ASKED.append("drive")
        if drive is None:
            raise RuntimeError("Error: credential propagation was unsuccessful")
        Path(point).mkdir(exist_ok=True)
        (Path(point) / "MyDrive").symlink_to(drive, target_is_directory=True)

    def download(path):
        ASKED.append("download")
        shutil.copy(path, downloads)

    ASKED.clear()
    names = ["google.colab", "google.colab.drive", "google.colab.files"]
    made = {name: module_from_spec(ModuleSpec(name, None)) for name in names}
    made["google.colab.drive"].mount, made["google.colab.files"].download = mount, download
    return made
