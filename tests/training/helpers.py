import os
import subprocess
import sys
from pathlib import Path

from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_multi_gpu_env
from transformers import TrainerCallback


class AfterStep(TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def interrupt():
    raise KeyboardInterrupt


def run_on_two_processes(*command):
    """Returns what the command printed. The processes talk over the loopback interface only."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d"]
    launch += ["--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", *command]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    options = {"cwd": Path(__file__).parents[2], "env": environment, "timeout": 300}
    return subprocess.run(launch, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


def launch_settings(name):
    """What `accelerate launch` makes of a shipped config: its options, and the environment of each process."""
    flags = [f"--config_file={Path(__file__).parents[2]}/configs/accelerate/{name}.yaml", "--num_processes=2"]
    args, *_ = _validate_launch_command(launch_command_parser().parse_args([*flags, "--main_process_port=0", "script"]))
    return args, prepare_multi_gpu_env(args)


def interrupt_at(monkeypatch, trainer_class, call):
    calls, original = [], trainer_class.training_step

    def step(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original(*args, **kwargs)

    monkeypatch.setattr(trainer_class, "training_step", step)
    return calls
