"""`./run_all.sh lab` serves the notebooks, with a kernel that imports this banditlib."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from toy_jobs import wait_until

ROOT = Path(__file__).parents[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    checkout = tmp_path_factory.mktemp("checkout")
    for name in ("banditlib", "notebooks"):
        shutil.copytree(ROOT / name, checkout / name)
    for name in ("run_all.sh", "pyproject.toml"):
        shutil.copy(ROOT / name, checkout)
    environment = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(checkout),
    }
    command = [checkout / "run_all.sh", "lab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    with (
        (checkout / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stderr=log) as server,
    ):
        try:
            pattern = r"(http://127\.0\.0\.1:(\d+))/lab\S*token=(\w+)"
            address, port, token = wait_until(
                lambda: re.search(pattern, (checkout / "log").read_text()), 120
            ).groups()
            wait_until(lambda: is_listening(int(port)))  # it prints its address first
            with requests.Session() as session:
                session.trust_env, session.headers["Authorization"] = False, f"token {token}"
                yield (
                    checkout,
                    lambda method, route, **body: session.request(method, address + route, json=body),
                )
        finally:
            server.terminate()


def test_kernel_imports_banditlib_from_the_checkout(lab):
    from jupyter_client import BlockingKernelClient

    checkout, send_request = lab
    assert "jupyterlab" in send_request("GET", "/lab/tree/notebooks").text.lower()
    kernel = send_request("POST", "/api/kernels", name="python3", path="notebooks").json()["id"]
    client, printed = BlockingKernelClient(), []
    client.load_connection_file(str(wait_until(lambda: next(checkout.rglob(f"kernel-{kernel}.json"), None))))
    client.start_channels(hb=False)  # a kernel that is slow to start would count as dead
    client.wait_for_ready(60)
    client.execute_interactive(
        "import banditlib; print(banditlib.__file__)",
        output_hook=lambda message: printed.append(message["content"].get("text", "")),
        timeout=60,
    )
    client.stop_channels()
    assert "".join(printed).strip() == str(checkout / "banditlib/__init__.py")


def test_saving_removes_machine_specific_metadata(lab):
    checkout, send_request = lab
    path = "notebooks/01_bandit_primer.ipynb"
    content = send_request("GET", f"/api/contents/{path}").json()["content"]
    content["metadata"]["language_info"]["version"] = "3.99"
    content["cells"][1]["metadata"]["scrolled"] = True
    assert send_request("PUT", f"/api/contents/{path}", type="notebook", format="json", content=content).ok
    assert (checkout / path).read_bytes() == (ROOT / path).read_bytes()
