"""The project as a user installs it, outside the checkout. Run by ``make test-package``.

The dependencies come from this environment, so that PyTorch is not downloaded again.
"""

import json
import os
import socket
import subprocess
import sys

import pytest

from tools import ROOT

pytestmark = pytest.mark.package

#: As ``sitecustomize``, this ends a process that reaches for the network or the checkout. It does
#: not raise, since the caller might catch that and carry on.
GUARD = f"""
import os, sys

CHECKOUT = {tuple(f"{ROOT / folder}{os.sep}" for folder in ("dspark_mini", "data"))!r}

def guard(event, args):
    network = event in ("socket.connect", "socket.getaddrinfo")
    if network or (event == "open" and str(args[0]).startswith(CHECKOUT)):
        print("Forbidden:", event, args, file=sys.stderr, flush=True)
        os._exit(1)

sys.addaudithook(guard)
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "-q", "--no-deps"], check=True)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    [built] = folder.glob("dspark_mini-*-any.whl")  # the name that the setup cell looks for
    return built


def git_url(folder):
    """A repository of the working tree, so that uncommitted work is tested too."""
    subprocess.run(["git", "init", "-q", folder], check=True)
    git = ["git", f"--git-dir={folder / '.git'}", f"--work-tree={ROOT}"]
    for setting in ("user.name=test", "user.email=", "commit.gpgsign=false", "core.compression=0"):
        git += ["-c", setting]
    subprocess.run([*git, "add", "--all"], check=True)
    subprocess.run([*git, "commit", "-q", "--no-verify", "-m", "Snapshot"], check=True)
    return f"git+{folder.as_uri()}"


def run_guarded(site, *arguments):
    (site / "sitecustomize.py").write_text(GUARD)
    env = os.environ | {"PYTHONPATH": str(site), "HF_HOME": str(site / "empty")}
    env.pop("HF_HUB_OFFLINE", None)  # it would hide an attempt to connect
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=site.parent, env=env, capture_output=True, text=True)


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_generates_with_no_network(tmp_path, source):
    site = tmp_path / "site"
    pip("install", "--target", site, source(tmp_path / "source"))
    options = ["--target", "qwen3-mini", "--max-new-tokens", "24", "--json"]
    result = run_guarded(site, site / "bin" / "dspark", "generate", "Say hello.", *options)
    assert result.returncode == 0, result.stderr
    response = json.loads(result.stdout)
    assert response["text"].strip() and response["drafter"] == "dspark-lookup"


def test_the_guard_catches_the_checkout_and_the_network(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; socket.socket().connect({server.getsockname()})"
        for code, event in [("import dspark_mini", "open"), (connect, "socket.connect")]:
            assert f"Forbidden: {event}" in run_guarded(tmp_path, "-c", code).stderr
