"""A delegate for faults that real ones can't produce.

Its config says what to do for a verb, as in `"ADD": {"stdout": "garbage", "exit": 1}`; so does a file
/run/lab/script.json, which wins. The keys are `wait_for` (a file), `sleep`, `daemon`, `stderr`, `flood`,
`stdout`, `signal`, `exit` and `exec` (a real plugin to become). Named `scripted-0.3.1`, it speaks no later
version. Every call is noted in /run/lab/calls.
"""

import json
import os
import sys
import time

VERSIONS = ["0.1.0", "0.2.0", "0.3.0", "0.3.1", "0.4.0", "1.0.0", "1.1.0"]


def misbehave(action):
    """Do the part of an action that comes before the answer: wait, start a daemon, sleep, write or die."""
    deadline = time.monotonic() + 60
    while not os.path.exists(action.get("wait_for", "/")) and time.monotonic() < deadline:
        time.sleep(0.01)
    if "daemon" in action:
        daemon = os.posix_spawnp("sleep", ["sleep", str(action["daemon"])], os.environ, setsid=True)
        with open("/run/lab/daemon", "w") as file:
            file.write(str(daemon))
    time.sleep(action.get("sleep", 0))
    sys.stderr.write(action.get("stderr", ""))
    for _ in range(action.get("flood", 0)):
        sys.stdout.write("x" * 2**20)
    if "signal" in action:
        os.kill(os.getpid(), action["signal"])


def main():
    """Answer one CNI call as the script says, and return the exit status."""
    name, verb = os.path.basename(sys.argv[0]), os.environ.get("CNI_COMMAND")
    if not verb:
        return print("scripted v0.0.1", file=sys.stderr)
    raw = sys.stdin.read()
    config = json.loads(raw)
    with open("/run/lab/calls", "a") as calls:
        calls.write(
            json.dumps({"type": name, "verb": verb, "env": dict(os.environ), "stdin": config, "pid": os.getpid()})
            + "\n"
        )
    speaks = VERSIONS[: VERSIONS.index(name.partition("-")[2] or VERSIONS[-1]) + 1]
    action = config.get(verb, {})
    if os.path.exists("/run/lab/script.json"):
        with open("/run/lab/script.json") as file:
            action = json.load(file).get(verb, action)
    if verb == "VERSION":
        action = {"stdout": {"cniVersion": speaks[-1], "supportedVersions": speaks}}
    elif config["cniVersion"] not in speaks:
        action = {"stdout": {"code": 1, "msg": "incompatible CNI versions"}, "exit": 1}
    misbehave(action)
    if "exec" in action:
        import subprocess  # Loading it would be a third of any other call.

        return subprocess.run([action["exec"]], input=raw, text=True, close_fds=False).returncode
    output = action.get("stdout", config.get("prevResult", {}) if verb == "ADD" else "")
    sys.stdout.write(output if isinstance(output, str) else json.dumps(output))
    return action.get("exit", 0)


if __name__ == "__main__":
    sys.exit(main())
