import subprocess
import sys

import hf_lmtools

# It imports the libraries first, so that only what the package itself does is seen.
SCRIPT = """
import atexit, gc, logging, os, signal, sys, threading, warnings
import accelerate, babel, huggingface_hub, py3langid, sacrebleu, torch, transformers
import torch.nn.attention.flex_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, pipeline

def attributes(kind):  # Python caches a class's annotations there when they are first read.
    return {name: value for name, value in vars(kind).items() if not name.startswith("__annotat")}

def state():
    return {
        "attention": (sorted(AttentionInterface()), sorted(AttentionMaskInterface())),
        "operators": hasattr(torch.ops.hf_lmtools, "row_attention"),
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers), transformers.logging.get_verbosity()),
        "threads": (threading.active_count(), torch.get_num_threads()),
        "interpreter": (gc.isenabled(), sys.getrecursionlimit(), list(sys.path), signal.getsignal(signal.SIGINT)),
        "torch": (torch.get_default_dtype(), torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()),
        "kernels": (torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.mkldnn.enabled),
        "classes": [attributes(each) for each in (PreTrainedModel, torch.nn.Module, transformers.GenerationMixin)],
    }

before = state()
import hf_lmtools
print([name for name, value in state().items() if value != before[name]])
"""


def test_importing_the_package_changes_only_the_auto_and_pipeline_registries():
    assert subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_dir_lists_every_public_name():
    assert dir(hf_lmtools) == sorted(hf_lmtools.__all__) and all(hasattr(hf_lmtools, name) for name in dir(hf_lmtools))
