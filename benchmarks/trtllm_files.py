"""Tries a folder of `trtllm-serve disaggregated` files on a tiny model: `baton check`, then one served request.

    python -m benchmarks.trtllm_files FOLDER

A file that names DeepSeek gets a tiny model of that family, and any other a Llama.
Each file is checked as it is. It is served with `--launch` from a copy whose addresses are free ports on loopback, and
its answer must equal one plain worker's, bit for bit. Exits with 1 unless each file does that or is named in --refused.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from baton.config.schema import ClusterConfig, validate
from baton.config.yaml_file import read_yaml
from tests.support.prediction import write_predicting
from tests.support.requests import EXACT, bits
from tests.support.servers import BATON, FORCED_HANDOFF, Server, free_port_range
from tests.support.tiny_model import write_tiny_model

BODY = {**EXACT, "prompt": "the same bits " * 20, "seed": 1, "ignore_eos": True}


def on_free_ports(path):
    settings = read_yaml(path)
    groups = validate(ClusterConfig, settings, str(path), set()).groups
    urls = list(dict.fromkeys(url for group in groups.values() for url in group.urls))
    moved = {url: f"127.0.0.1:{port}" for port, url in enumerate(urls, free_port_range(len(urls)))}
    for name, group in groups.items():
        if group.urls:
            settings[name] = {**settings[name], "urls": [moved[url] for url in group.urls]}
    return {**settings, "hostname": "127.0.0.1", "port": 0}


def try_file(path, model, expected, scratch):
    """Its verdict, and what there is to add."""
    checked = subprocess.run([*BATON, "check", "-c", path, "--model", model], capture_output=True, text=True)
    if checked.returncode:
        return "refused", checked.stderr.strip().removeprefix(f"baton: error: {path}: ")
    (scratch / "moved.yaml").write_text(yaml.safe_dump(on_free_ports(path) | FORCED_HANDOFF))
    with Server(scratch, "disaggregated", "-c", "moved.yaml", "--model", model, "--launch") as server:
        try:
            answer = bits(server.ready().complete(**BODY))
        except AssertionError as error:
            return "failed", str(error).strip().rpartition("\n")[2]
        workers = len({worker["pid"] for worker in server.workers()})
        detail = f"{workers} worker(s), {server.total('blocks_received', 'generation')} blocks moved"
        return "served" if answer == expected else "differs", detail


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="*", metavar="GLOB", help="of the files' names")
    parser.add_argument("--refused", nargs="*", default=[], metavar="GLOB", help="files that must be refused")
    args = parser.parse_args()
    paths = sorted(path for path in args.folder.absolute().glob(args.only) if path.suffix.lower() in (".yaml", ".yml"))
    if not paths:
        parser.error(f"{args.folder} holds no such YAML file")
    surprises = 0
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        llama = write_tiny_model(scratch / "llama", num_hidden_layers=4)
        deepseek, expected = write_predicting(scratch / "deepseek", "deepseek_v3"), {}
        for path in paths:
            if (model := deepseek if "deepseek" in path.read_text().lower() else llama) not in expected:
                with Server(scratch, "serve", model, "--port", 0, "--num_threads", 1) as plain:
                    expected[model] = bits(plain.ready().complete(**BODY))
            verdict, detail = try_file(path, model, expected[model], scratch)
            surprises += verdict != ("refused" if any(map(path.match, args.refused)) else "served")
            print(f"{verdict:8} {path.name}: {detail}", flush=True)
    sys.exit(1 if surprises else 0)


if __name__ == "__main__":
    main()
