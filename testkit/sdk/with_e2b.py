"""E2B's own SDK against the emulator, and our requests against its models."""

import inspect
import json
import re
import time

import attrs
import e2b
from e2b import Sandbox, SandboxQuery
from e2b.api.client import models
from e2b.api.client.api.sandboxes import get_v2_sandboxes, post_sandboxes, post_sandboxes_sandbox_id_connect
from e2b.api.client.api.snapshots import get_snapshots
from e2b.api.client_sync import get_api_client
from e2b.connection_config import ConnectionConfig
from e2b.envd.process import process_pb
from harness import control, fetch, raises, requests


def every(paginator):
    found = []
    while paginator.has_next:
        found += paginator.next_items()
    return found


def tour():
    labels = {"run": "a b/c%d&e"}
    lifecycle = {"on_timeout": "pause", "paused_retention": 3600}
    sandbox = Sandbox.create(timeout=120, metadata=labels, envs={"A": "1"}, lifecycle=lifecycle, idempotency_key="k")
    commands(sandbox)
    terminal(sandbox)
    files(sandbox)
    listing(sandbox, labels)
    ports()
    lifetime(sandbox)
    snapshots(sandbox)
    older_routes()
    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    raises(e2b.SandboxNotFoundException, sandbox.get_info)
    raises(e2b.AuthenticationException, lambda: Sandbox.create(api_key="e2b_" + "1" * 40))
    raises(e2b.SandboxException, lambda: Sandbox.create("no-such-template"))
    assert control("sandboxes") == []


def commands(sandbox):
    result = sandbox.commands.run("echo $A $B $(whoami) $PWD; echo oops >&2", envs={"B": "2"})
    assert (result.stdout, result.stderr, result.exit_code) == ("1 2 user /home/user\n", "oops\n", 0), result
    assert raises(e2b.CommandExitException, lambda: sandbox.commands.run("exit 3")).exit_code == 3
    raises(e2b.InvalidArgumentException, lambda: sandbox.commands.run("true", cwd="/nowhere"))

    cat = sandbox.commands.run("cat", background=True, stdin=True)
    assert [process.pid for process in sandbox.commands.list()] == [cat.pid]
    sandbox.commands.send_stdin(cat.pid, "typed")
    sandbox.commands.close_stdin(cat.pid)
    assert cat.wait().stdout == "typed"

    # A dropped stream stops nothing, and a signal reaches one pid.
    parent = sandbox.commands.run("sleep 601 & wait", background=True)
    parent.disconnect()
    again = sandbox.commands.connect(parent.pid)
    sandbox.commands.run("until pgrep -fx 'sleep 601'; do sleep 0.1; done")
    assert sandbox.commands.kill(parent.pid)
    assert raises(e2b.CommandExitException, again.wait).exit_code == -1
    sandbox.commands.run("pkill -fx 'sleep 601'")
    assert not sandbox.commands.kill(parent.pid)


def terminal(sandbox):
    shell, seen = sandbox.pty.create(e2b.PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(shell.pid, e2b.PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(shell.pid, b"stty size; exit\n")
    shell.wait(on_pty=seen.append)
    assert b"30 100" in b"".join(seen)


def files(sandbox):
    content = bytes(range(256)) * 1000
    assert sandbox.files.write("new folder/data", content).path == "/home/user/new folder/data"
    assert sandbox.files.read("~/new folder/data", format="bytes") == content
    raises(e2b.FileNotFoundException, lambda: sandbox.files.read("missing"))


def listing(sandbox, labels):
    others = [Sandbox.create("flexible", cpu_count=1, memory_mb=256) for _ in range(2)]
    assert len(every(Sandbox.list(limit=1))) == 3
    assert [found.sandbox_id for found in every(Sandbox.list(SandboxQuery(metadata=labels)))] == [sandbox.sandbox_id]
    assert (others[0].get_info().cpu_count, others[0].get_info().memory_mb) == (1, 256)
    assert all(other.kill() for other in others)


def ports():
    for is_public in [True, False]:
        with Sandbox.create(network={"allow_public_traffic": is_public}, allow_internet_access=False) as sandbox:
            url, token = f"http://{sandbox.get_host(8000)}/", sandbox.traffic_access_token
            headers = {} if is_public else {"e2b-traffic-access-token": token}
            sandbox.commands.run("echo hello >index.html; python3 -m http.server 8000", background=True)
            while (answer := fetch(url, headers))[0] == 502:
                time.sleep(0.05)
            assert answer == (200, b"hello\n") and fetch(url)[0] == (200 if is_public else 403)


def lifetime(sandbox):
    assert sandbox.pause() and not sandbox.pause() and not sandbox.is_running()
    assert Sandbox.connect(sandbox.sandbox_id, timeout=100).commands.run("ls").stdout == "new folder\n"
    sandbox.set_timeout(60)
    control("clock", {"advance": "61s"})
    assert sandbox.get_info().state == e2b.SandboxState.PAUSED
    sandbox.connect()


def snapshots(sandbox):
    name = sandbox.create_snapshot("saved", mode="filesystem").snapshot_id
    assert [snapshot.snapshot_id for snapshot in every(Sandbox.list_snapshots())] == [name]
    with Sandbox.create(name) as child:
        assert child.commands.run("ls").stdout == "new folder\n"
    assert Sandbox.delete_snapshot(name) and not Sandbox.delete_snapshot(name)


def older_routes():
    client = get_api_client(ConnectionConfig())
    made = post_sandboxes.sync(client=client, body=models.NewSandbox("base", secure=True))
    again = post_sandboxes_sandbox_id_connect.sync(made.sandbox_id, client=client, body=models.ConnectSandbox(60))
    assert again.envd_access_token == made.envd_access_token and Sandbox.kill(made.sandbox_id)


BODIES = {
    "/v2/sandboxes": models.NewSandboxV2,
    "/sandboxes": models.NewSandbox,
    "/v2/sandboxes/\\w+/connect": models.ConnectSandboxV2,
    "/sandboxes/\\w+/connect": models.ConnectSandbox,
    "/sandboxes/\\w+/pause": models.SandboxPauseRequest,
    "/sandboxes/\\w+/snapshots": models.SandboxSnapshotRequest,
}
QUERIES = {"/v2/sandboxes": get_v2_sandboxes, "/snapshots": get_snapshots}


def check_model(value):
    """The models take anything, so this looks for unknown fields and wrong types."""
    assert not getattr(value, "additional_properties", None), value
    for field in attrs.fields(type(value)):
        member, declared = getattr(value, field.name), str(field.type)
        if attrs.has(type(member)):
            check_model(member)
        else:
            assert type(member).__name__ in declared or "Any" in declared, (field.name, member)


def validate():
    for request in requests():
        path, body, headers = request["path"], request["body"], request["headers"]
        assert ("x-api-key" in headers) != ("e2b-sandbox-id" in headers), path
        if path.startswith("/process.Process/"):
            assert "connect-timeout-ms" not in headers
            message = body[5:] if headers["content-type"] == "application/connect+json" else body
            getattr(process_pb, path.rsplit("/")[-1] + "Request").from_json(message)
        elif path == "/files":
            assert set(request["query"]) == {"path"} and b'name="file"' in body[:200]
        elif request["method"] == "POST":
            [model] = [model for route, model in BODIES.items() if re.fullmatch(route, path)]
            check_model(model.from_dict(json.loads(body)))
        elif request["query"]:
            known = {name.replace("_", "") for name in inspect.signature(QUERIES[path].sync).parameters}
            assert {name.lower() for name in request["query"]} <= known, request
    raises(ValueError, lambda: process_pb.StartRequest.from_json('{"unknown": 1}'))
    raises(AssertionError, lambda: check_model(models.NewSandboxV2.from_dict({"templateID": "a", "timeout": "1"})))
    raises(AssertionError, lambda: check_model(models.NewSandboxV2.from_dict({"templateID": "a", "unknown": 1})))
