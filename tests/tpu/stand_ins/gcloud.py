"""A gcloud whose TPU is the folder $CLOUD: node.json describes it, and hosts/N is the home folder of worker N.

It follows the Cloud SDK 528: workers run at once and share stdin; --output-directory gets WORKER.log with stdout and
stderr together; a command runs again, up to ten times in all, only if ssh itself fails; scp keeps a file's mode.

A host with the file `down` refuses connections. One with `drop` loses the connection, once, after each command that
holds a line of that file.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
SSH_FAILED = 255


def parse():
    parser = argparse.ArgumentParser(prog="gcloud", allow_abbrev=False)
    groups = parser.add_subparsers(required=True)
    ls = groups.add_parser("storage").add_subparsers(required=True).add_parser("ls")
    ls.add_argument("url")
    ls.add_argument("--quiet", action="store_true")
    ls.set_defaults(action=list_bucket)
    tpu_vm = groups.add_parser("compute")
    for name in ("tpus", "tpu-vm"):
        tpu_vm = tpu_vm.add_subparsers(required=True).add_parser(name)
    commands = tpu_vm.add_subparsers(required=True)
    options = {
        describe: ["name", "--format"],
        ssh: ["name", "--worker", "--command", "--output-directory"],
        scp: ["source", "name", "--worker"],
        create: ["name", "--accelerator-type", "--version"],
        delete: ["name"],
    }
    for action, names in options.items():
        command = commands.add_parser(action.__name__, allow_abbrev=False)
        command.set_defaults(action=action)
        for name in (*names, "--zone"):
            command.add_argument(name)
        command.add_argument("--quiet", action="store_true")
    commands.choices["create"].add_argument("--spot", action="store_true")
    if alpha := sys.argv[1] == "alpha":
        commands.choices["create"].add_argument("--autocheckpoint-enabled", action="store_true")
    for name in ("ssh", "scp"):
        for route in ("--internal-ip", *["--tunnel-through-iap"] * alpha):
            commands.choices[name].add_argument(route, action="store_true")
    return parser.parse_args(sys.argv[1 + alpha :])


def node_of(given):
    file, name = CLOUD / "node.json", f"projects/p/locations/{given.zone}/nodes/{given.name.rstrip(':')}"
    if not file.exists() or (node := json.loads(file.read_text()))["name"] != name:
        sys.exit(f"ERROR: (gcloud.compute.tpus.tpu-vm) NOT_FOUND: Resource '{name}' was not found.")
    return node


def describe(given):
    node = node_of(given)
    print({"json": json.dumps(node), "value(state)": node["state"]}[given.format])


def delete(given):
    node_of(given)
    (CLOUD / "node.json").rename(CLOUD / "deleted.json")
    for home in CLOUD.glob("hosts/*"):
        shutil.rmtree(home)
        home.mkdir()


def create(given):
    (CLOUD / "node.json").write_text(json.dumps(json.loads((CLOUD / "deleted.json").read_text()) | {"state": "READY"}))


def on_workers(given, attempt):
    node = node_of(given)
    if node["state"] in ("PREEMPTED", "TERMINATED", "STOPPED"):
        sys.exit(f'ERROR: This TPU has state "{node["state"]}", so it cannot be currently SSH\'ed into.')
    count = len(node["networkEndpoints"]) // max(len(node.get("networkConfigs", ())), 1)
    workers = range(count) if given.worker == "all" else [int(given.worker or 0)]
    if max(workers) >= count:
        sys.exit(f"ERROR: Invalid value for [--worker]: worker index {max(workers)} is larger than the valid ones.")
    statuses = dict.fromkeys(workers, SSH_FAILED)

    def with_retries(worker):
        for _ in range(10):
            print(f"SSH: Attempting to connect to worker {worker}...", file=sys.stderr)
            statuses[worker] = attempt(CLOUD / "hosts" / str(worker))
            if statuses[worker] != SSH_FAILED:
                break

    threads = [threading.Thread(target=with_retries, args=(worker,)) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    sys.exit(next(filter(None, statuses.values()), 0))


def ssh(given):
    dropped = set()

    def attempt(home):
        with Path(given.output_directory, f"{home.name}.log").open("ab", buffering=0) as output:
            if (home / "down").exists():
                output.write(b"ssh: connect to host 192.0.2.1 port 22: Connection timed out\r\n")
                return SSH_FAILED
            output.write(b"Warning: Permanently added 'tpu.1-0' (ED25519) to the list of known hosts.\r\n")
            # Nothing of the caller's environment arrives. As with ssh, the call lasts until the output is closed.
            environment = {"HOME": str(home), "PATH": str(CLOUD / "bin")}
            done = subprocess.run(["bash", "-c", given.command], cwd=home, env=environment, capture_output=True)
            output.write(done.stdout + done.stderr)
            words = (home / "drop").read_text().splitlines() if (home / "drop").exists() else []
            if home not in dropped and any(word in given.command for word in words):
                dropped.add(home)
                return SSH_FAILED
            return done.returncode

    on_workers(given, attempt)


def scp(given):
    def attempt(home):
        if (home / "down").exists():
            return SSH_FAILED
        shutil.copy(given.source, home)
        return 0

    on_workers(given, attempt)


def list_bucket(given):
    """Buckets are folders under $CLOUD/buckets."""
    bucket, _, name = given.url.removeprefix("gs://").partition("/")
    if bucket == "private":
        sys.exit("ERROR: (gcloud.storage.ls) HTTPError 403: does not have storage.objects.list access.")
    if not (CLOUD / "buckets" / bucket).is_dir():
        sys.exit(f"ERROR: (gcloud.storage.ls) gs://{bucket} not found: 404.")
    if not (CLOUD / "buckets" / bucket / name).exists():
        sys.exit("ERROR: (gcloud.storage.ls) One or more URLs matched no objects.")
    print(given.url)


with (CLOUD / "calls.jsonl").open("a") as calls:
    print(json.dumps(sys.argv[1:]), file=calls)
arguments = parse()
arguments.action(arguments)
