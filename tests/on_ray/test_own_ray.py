"""The Ray that memtape starts or joins by itself."""

import importlib
import json
import ntpath
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import psutil
import pytest
import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader
from ray.cluster_utils import Cluster

import memtape as mt
from memtape.cli.main import main
from memtape.ray.backend import loopback_interface
from memtape.ray.local import confined

pytestmark = pytest.mark.xdist_group("ray")

TASK = "memtape/StatelessCartPole-v0"
PATIENT = {"ray_timeout_seconds": 400}


def processes_of(home):
    """Those that were started with the given home folder, or by one that was."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.environ().get("HOME", "").startswith(home):
                found += [process, *process.children(recursive=True)]
        except psutil.Error:
            pass
    return found


def test_a_workers_error_is_shown_once_and_ray_is_gone_afterwards(tmp_path, capfd, monkeypatch):
    importlib.import_module("memtape.store.events")  # Importing tensorboardX sets a variable.
    before = dict(os.environ), signal.getsignal(signal.SIGTERM)
    seen, shut_down = [], ray.shutdown

    def note_processes():
        seen.extend(processes_of(os.path.join(tempfile.gettempdir(), "memtape-ray-")))
        shut_down()

    monkeypatch.setattr(ray, "shutdown", note_processes)
    flags = "--env support.fateful:Fateful --env-args.step 20 --rollout.envs 2 --rollout.steps 16"
    flags += " --algorithm ppo --workers 2 --ray-timeout-seconds 400 --json"
    assert main(["train", *flags.split(), "--out", str(tmp_path)]) == 2
    out, err = capfd.readouterr()
    assert not out and "Traceback" not in err
    assert "error: on worker 1: environment 0 raised" in err
    assert err.count("KeyError: 'the gearbox fell off'") == 1
    assert mt.PPO.resume(tmp_path, workers=0).train(1).steps == 64

    # PyTorch sets a variable of its own when its compiler is first imported.
    changed = {name for name, _ in os.environ.items() ^ before[0].items()}
    assert sorted(changed - {"TORCHINDUCTOR_CACHE_DIR"}) == []
    assert signal.getsignal(signal.SIGTERM) == before[1]
    assert not ray.is_initialized()
    assert len(seen) >= 3
    assert not psutil.wait_procs(seen, 30)[1]


def test_rays_services_are_confined_whatever_the_user_has_set(tmp_path, monkeypatch):
    """No Ray starts here, so the guard's switches can be turned off."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    before = dict(os.environ)
    with pytest.raises(ZeroDivisionError), confined(tmp_path):
        assert "local" in Path("~/ray_bootstrap_config.yaml").expanduser().read_text()
        assert Path.home() == tmp_path and not ray_constants.ENABLE_RAY_CLUSTER
        assert ntpath.expanduser("~") == str(tmp_path)
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        raise ZeroDivisionError
    assert dict(os.environ) == before and ray_constants.ENABLE_RAY_CLUSTER


@pytest.mark.parametrize("name", ["lo", "lo0", "Loopback Pseudo-Interface 1"])
def test_the_loopback_interface_is_found_by_its_address(name, monkeypatch):
    addresses = {"eth0": ["10.0.0.2"], name: ["::1", "127.0.0.1"]}
    found = {key: [SimpleNamespace(address=a) for a in each] for key, each in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    assert loopback_interface() == name


@pytest.mark.slow
def test_nothing_of_ray_outlives_a_killed_program():
    code = "import memtape.ray\nwith memtape.ray.local_ray(num_cpus=1): input('started\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as program:
        assert program.stdout.readline().strip() == b"started"
        left = psutil.Process(program.pid).children(recursive=True)
        (home,) = {word for p in left for word in p.cmdline() if "memtape-ray-" in word}
        program.kill()
    assert len(left) >= 5
    deadline = time.monotonic() + 15
    while left and time.monotonic() < deadline:
        time.sleep(0.2)
        left = [p for p in left if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert not left and not Path(home).exists()


@pytest.mark.parametrize(("listens", "message"), [(False, "refused"), (True, "no answer within")])
def test_an_unreachable_cluster_is_an_error(listens, message):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        address = f"127.0.0.1:{port.getsockname()[1]}"
        with pytest.raises(mt.Error, match=f"cannot reach a Ray cluster at {address}.*{message}"):
            mt.PPO(TASK, workers=1, ray_address=address, ray_timeout_seconds=2).train(1)
    assert not ray.is_initialized()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 4000}, "4000 workers need 4000 cores"),
        ({"workers": 1, "ray_address": "ray://127.0.0.1:1"}, "host:port"),
        ({"workers": 1, "ray_address": "127.0.0.1"}, "host:port"),
        ({"workers": 1, "device": "cuda:1"}, "Ray chooses"),
        ({"workers": 1, "memory": {"kind": "attention", "heads": 7}}, "memory.heads"),
    ],
)
def test_a_mistake_is_found_before_ray_starts(settings, message):
    with pytest.raises(mt.Error, match=message):
        mt.PPO(TASK, **settings).train(1)
    assert not ray.is_initialized()


def test_without_ray_there_is_an_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "memtape.ray")
    for attempt in (
        lambda: mt.PPO(TASK, workers=2),
        lambda: importlib.import_module("memtape.ray"),
    ):
        with pytest.raises(mt.Error, match=r"pip install 'memtape\[ray\]'"):
            attempt()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_two_workers_solve_stateless_cartpole(seed):
    with mt.PPO(TASK, workers=2, seed=seed, rollout={"envs": 16}, **PATIENT) as ppo:
        result = ppo.train(1_000_000, until_return=475)
    print(result)
    assert result.mean_return >= 475


@pytest.mark.slow
def test_a_run_works_across_two_nodes_and_resumes_with_another_number_of_workers(tmp_path):
    def make():
        node = ray.get_runtime_context().get_node_id() if os.environ.get("RANK") else "driver"
        (tmp_path / "nodes" / node).touch()
        return gym.make(TASK)

    for name in ("home", "nodes"):
        (tmp_path / name).mkdir()
    out, small = tmp_path / "run", {"rollout": {"envs": 2, "steps": 16}, **PATIENT}
    with confined(tmp_path / "home"):
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            cluster.add_node(num_cpus=1)
            with mt.PPO(make, workers=2, ray_address=cluster.address, **small) as ppo:
                ppo.train(128, out=out)
            assert len(list((tmp_path / "nodes").iterdir())) == 3
            with mt.PPO.resume(out, workers=1) as ppo:
                ppo.train(192)
        finally:
            cluster.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["steps"] for row in rows] == [64, 128, 160, 192]
