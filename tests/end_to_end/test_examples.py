"""The programs in `examples/`, run as their users run them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.end_to_end.operator_calls import ADMIN_KEY
from tests.end_to_end.sabotage import pids
from tests.support.servers import AS_SHIPPED, Server, wait_until

GRPO = Path(__file__).parents[2] / "examples" / "grpo.py"


@pytest.mark.slow
def test_grpo_learns_and_repeats_itself_though_a_worker_is_killed(real, tmp_path):
    with Server.cluster(tmp_path, real, admin_key=ADMIN_KEY, **AS_SHIPPED) as server:
        command = [sys.executable, GRPO, "--url", server.ready().url, "--steps"]
        options = {"env": {**os.environ, "BATON_ADMIN_KEY": ADMIN_KEY}, "text": True}
        calm = subprocess.check_output([*command, "9"], **options).splitlines()
        with subprocess.Popen([*command, "3"], stdout=subprocess.PIPE, **options) as run:
            first, victim = run.stdout.readline(), pids(server)["generation"]
            before = server.total("tokens_generated")
            wait_until(lambda: server.total("tokens_generated") > before, "the second step's rollouts have begun")
            os.kill(victim, signal.SIGKILL)
            assert (first + run.stdout.read()).splitlines() == calm[:3]
    rewards = [float(line.split()[3]) for line in calm]
    assert run.returncode == 0 and sum(rewards[6:]) > sum(rewards[:3])
