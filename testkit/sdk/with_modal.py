"""Modal's own SDK against the emulator, and our messages against its descriptors."""

import re
import subprocess
import sys
import time
from pathlib import Path

import modal
from google.protobuf import any_pb2
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass
from harness import control, fetch, raises, requests
from modal.exception import AlreadyExistsError, InvalidError, NotFoundError
from modal_proto import api_pb2, task_command_router_pb2

WIRE = Path(__file__).parents[2] / "providers/modal/src/wire.rs"
FILES = [module.DESCRIPTOR for module in (any_pb2, api_pb2, task_command_router_pb2)]
# The SDK streams a file to this program of Modal's, which takes `{"WriteFile": {"path": ...}}`.
FS_TOOLS = """#!/usr/bin/python3
import json, sys
open(json.loads(sys.argv[1])["WriteFile"]["path"], "wb").write(sys.stdin.buffer.read())
"""


def sh(sandbox, script, stdin=b""):
    process = sandbox.exec("sh", "-c", script, text=False)
    process.stdin.write(stdin)
    process.stdin.write_eof()
    process.stdin.drain()
    return process.stdout.read(), process.stderr.read(), process.wait()


def cli(*args):
    return subprocess.run([sys.executable, "-BS", "-m", "modal", *args], check=True, capture_output=True).stdout


def tour():
    raises(NotFoundError, lambda: modal.App.lookup("demo"))
    app = modal.App.lookup("demo", create_if_missing=True)
    image = modal.Image.from_registry("debian:12", setup_dockerfile_commands=["RUN echo built >/opt/made"])
    sandbox = modal.Sandbox.create(
        *("sleep", "infinity"),
        app=app,
        image=image,
        name="first",
        gpu="h100:2",
        timeout=600,
        tags={"run": "1"},
        secrets=[modal.Secret.from_name("example")],
        env={"A": "b c"},
        volumes={"/data": modal.Volume.from_name("example")},
        encrypted_ports=[8080],
    )
    look = "cat /opt/made; echo $A $EXAMPLE_TOKEN; nvidia-smi | wc -l; echo oops >&2; exit 3"
    assert sh(sandbox, look) == (b"built\nb c example-token-value\n2\n", b"oops\n", 3)
    assert sh(sandbox, "cat", b"\x00\xff") == (b"\x00\xff", b"", 0)
    assert sh(sandbox, "kill -9 $$")[2] == 137
    assert sandbox.exec("sh", "-c", "echo $B $PWD", env={"B": "2"}, workdir="/opt").stdout.read() == "2 /opt\n"

    sh(sandbox, "cd /__modal/.bin; cat >modal-sandbox-fs-tools; chmod +x *", FS_TOOLS.encode())
    control("faults", {"route": "/TaskExecStdinWriteStream", "fault": "unavailable"})
    sandbox.filesystem.write_bytes(b"hello" * 200_000, "/root/index.html")
    sh(sandbox, "cd /root; python3 -m http.server 8080 >/dev/null 2>&1 &")
    while (answer := fetch(sandbox.tunnels()[8080].url))[0] == 502:
        time.sleep(0.05)
    assert answer == (200, b"hello" * 200_000)

    def create(*command, **more):
        return modal.Sandbox.create(*(command or ("sleep", "infinity")), **{"app": app, "image": image, **more})

    raises(AlreadyExistsError, lambda: create(name="first"))
    raises(InvalidError, lambda: create(gpu="Z9"))
    raises(NotFoundError, lambda: create(secrets=[modal.Secret.from_name("absent")]))
    assert modal.Sandbox.from_name("demo", "first").object_id == sandbox.object_id
    assert sandbox.get_tags() == {"run": "1"} and sandbox.poll() is None

    saved = sandbox.snapshot_filesystem()
    saved.publish("saved")
    assert b"saved:latest" in cli("image", "names", "list", "--json")
    copy = create(image=modal.Image.from_name("saved"), block_network=True)
    assert sh(copy, "wc -c </root/index.html")[0] == b"1000000\n"
    assert [found.object_id for found in modal.Sandbox.list(app_id=app.app_id, tags={"run": "1"})] == [
        sandbox.object_id
    ]
    subprocess.run([sys.executable, "-BS", "-c", LIST_PAGES, app.app_id], check=True)
    cli("image", "names", "delete", "--yes", "saved:latest")
    modal.Image.objects.delete(saved.object_id)

    own = modal.Volume.from_name("own", create_if_missing=True, version=2)
    create("sh", "-c", "echo kept >/own/file", volumes={"/own": own}).wait()
    assert [(entry.path, entry.size) for entry in own.listdir("/")] == [("file", 5)]
    assert [volume.name for volume in modal.Volume.objects.list()] == ["own", "example"]
    modal.Volume.objects.delete("own")
    raises(NotFoundError, lambda: modal.Volume.from_name("own").hydrate())

    copy.terminate(wait=True)
    control(f"sandboxes/{sandbox.object_id}", method="DELETE")
    assert copy.returncode == 137 and "preempted" in repr(sandbox.status()).lower()
    assert control("sandboxes") == []


# Listing by pages is the default, which the emulator's variables turn off along with V2 sandboxes.
LIST_PAGES = """import os, sys
del os.environ["MODAL_SANDBOX_V2"]
import modal
assert len(list(modal.Sandbox.list(app_id=sys.argv[1]))) == 2
assert modal.Sandbox.from_name("demo", "first").poll() is None
"""


def awkward_tour():
    app = modal.App.lookup("demo", create_if_missing=True)
    image = modal.Image.from_registry("debian:12", setup_dockerfile_commands=["ENTRYPOINT []", "RUN seq 3"])
    control("faults", {"route": "/SandboxCreate$", "fault": "rate_limited"})
    control("faults", {"route": "/SandboxCreate$", "fault": "bad_gateway"})
    sandbox = modal.Sandbox.create("sleep", "infinity", app=app, image=image, gpu="T4")
    assert len(control("sandboxes")) == 1 and sh(sandbox, "echo one")[0] == b"one\n"
    time.sleep(3.1)
    control("faults", {"route": "/TaskExecStdioRead", "fault": {"cut": 1}})
    assert sh(sandbox, "echo one; sleep 0.2; echo two")[0] == b"one\ntwo\n"
    sandbox.terminate(wait=True)
    failing = modal.Image.from_registry("debian:12", setup_dockerfile_commands=["RUN exit 7"])
    raises(modal.exception.RemoteError, lambda: modal.Sandbox.create(app=app, image=failing))


def section(name):
    return re.search(rf"^{name}! {{(.*?)^}}", WIRE.read_text(), re.S | re.M).group(1)


def blocks(name):
    return re.findall(r'([\w."]+) {(.*?)}', section(name), re.S)


def compare_field(field, number, rust_type, kinds, enums):
    assert field.number == int(number) and field.is_repeated == ("repeated" in kinds), field.full_name
    if field.message_type:
        assert kinds.startswith("message") and f"<{field.message_type.name}>" in rust_type, field.full_name
    elif field.enum_type:
        assert kinds == f'enumeration = "{field.enum_type.name}"', field.full_name
        enums[field.enum_type.name] = field.enum_type
    else:
        assert field.type == getattr(FieldDescriptor, f"TYPE_{re.match(r'[a-z0-9]+', kinds)[0].upper()}"), (
            field.full_name
        )
        # We never send empty data in a stream, so its presence needs no mark.
        is_streamed = field.full_name.endswith("StreamRequest.data")
        assert field.has_presence == ("optional" in kinds) or is_streamed, field.full_name


def compare_descriptors():
    messages, enums = {name: type for file in FILES for name, type in file.message_types_by_name.items()}, {}
    fields = 0
    for name, body in blocks("messages"):
        for number, field, rust_type, kinds in re.findall(r"(\d+) (\w+): (\S+) \[(.*?)\]", body):
            compare_field(messages[name].fields_by_name[field], number, rust_type, kinds, enums)
            fields += 1
    assert fields == section("messages").count(": ") > 100
    assert {name for name, _ in blocks("enums")} == set(enums)
    for name, body in blocks("enums"):
        for value, number in re.findall(r"(\w+) = (\d+)", body):
            theirs = enums[name].values_by_number[int(number)].name
            assert f"_{theirs}".endswith(re.sub("([A-Z])", r"_\1", value).upper()), (name, value, theirs)
    services = {service.full_name: service for file in FILES for service in file.services_by_name.values()}
    for service, body in blocks("calls"):
        for call, reply in re.findall(r"(\w+)Request -> (\S+),", body):
            method = services[service.strip('"')].methods_by_name[call]
            assert method.input_type.name == f"{call}Request" and reply in ("()", method.output_type.name), call
    return services


def validate():
    services = compare_descriptors()
    for request in requests():
        _, service, call = request["path"].split("/")
        body = request["body"]
        while body:
            end = 5 + int.from_bytes(body[1:5])
            message = GetMessageClass(services[service].methods_by_name[call].input_type).FromString(body[5:end])
            size, body = message.ByteSize(), body[end:]
            message.DiscardUnknownFields()
            assert message.ByteSize() == size, f"{call} has a field that Modal lacks"
