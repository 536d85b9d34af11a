"""Fly.io's own SDK against the emulator. It ships no schemas, so our requests are held to its types and its own."""

import dataclasses
import inspect
import io
import json
import os
import time

import sprites
from harness import control, fetch, raises, requests
from sprites import SpritesClient
from sprites.types import ListOptions, NetworkPolicy, PolicyRule, URLSettings

NAME = "sandfan-ws-1"


def tour():
    client = SpritesClient(os.environ["SPRITES_TOKEN"], base_url=os.environ["SPRITES_API_URL"])
    sprite = client.create_sprite(NAME, labels=["run-1"], url_settings=URLSettings(auth="public"))
    client.create_sprite("sandfan-ws-2")
    raises(sprites.SpriteError, lambda: client.create_sprite(NAME))
    assert client.get_sprite(NAME).status == "cold" and client.list_sprites(ListOptions(max_results=1)).has_more
    assert [found.name for found in client.list_all_sprites("sandfan-")] == [NAME, "sandfan-ws-2"]

    assert sprite.command("cat", stdin=io.BytesIO(b"\x00\xff")).output() == b"\x00\xff"
    result = sprite.run("sh", "-c", "whoami; pwd; echo oops >&2; exit 3", cwd="/nowhere", capture_output=True)
    assert (result.stdout, result.stderr, result.returncode) == (b"sprite\n/home/sprite\n", b"oops\n", 3), result
    assert sprite.command("sh", "-c", "echo $A.$HOME", env={"A": "b c"}).output() == b"b c.\n"
    assert b"30 100" in sprite.command("stty", "size", tty=True, tty_rows=30, tty_cols=100).output()

    file = sprite.filesystem("/home/sprite") / "new folder/index.html"
    file.write_bytes(b"hello")
    assert [message.type for message in sprite.create_checkpoint("base")] == ["info", "complete"]
    assert [(saved.id, saved.comment) for saved in sprite.list_checkpoints()][1:] == [("v1", "base")]
    file.write_bytes(b"damaged")
    assert [message.type for message in sprite.restore_checkpoint("v9")] == ["info", "error"]
    assert [message.type for message in sprite.restore_checkpoint("v1")] == ["info", "complete"]
    time.sleep(1)
    assert file.read_bytes() == b"hello"

    sprite.run("sh", "-c", "cd new*; python3 -m http.server 8080 >/dev/null 2>&1 &")
    while (answer := fetch(client.get_sprite(NAME).url + "/"))[0] == 502:
        time.sleep(0.05)
    assert answer == (200, b"hello") and fetch(client.get_sprite("sandfan-ws-2").url)[0] == 401

    reach = ("curl", "-s", os.environ["SPRITES_API_URL"])
    assert sprite.run(*reach, capture_output=True).returncode == 0
    sprite.update_network_policy(NetworkPolicy([PolicyRule(domain="*", action="deny")]))
    assert sprite.get_network_policy().rules[0].action == "deny"
    assert sprite.run(*reach, capture_output=True).returncode != 0

    for name in [NAME, "sandfan-ws-2"]:
        client.destroy_sprite(name)
    raises(sprites.NotFoundError, lambda: client.get_sprite(NAME))
    raises(sprites.AuthenticationError, SpritesClient("wrong", base_url=client.base_url).list_sprites)
    assert control("sandboxes") == []


def validate():
    for request in requests():
        route, query = (request["method"], request["path"].split("/")[-1]), set(request["query"])
        body = json.loads(request["body"]) if request["method"] == "POST" and request["body"] else {}
        if route == ("POST", "sprites"):
            assert set(body) <= set(inspect.signature(SpritesClient.create_sprite).parameters), body
            URLSettings(**body["url_settings"])
        elif route == ("POST", "network"):
            assert NetworkPolicy([PolicyRule(**rule) for rule in body["rules"]]).rules
        elif route == ("POST", "checkpoint"):
            assert set(body) == {"comment"}
        elif route == ("GET", "sprites"):
            assert query <= {field.name for field in dataclasses.fields(ListOptions)}, query
        elif route == ("PUT", "write"):
            assert query == {"path", "workingDir", "mode", "mkdirParents"}, query
        elif route == ("GET", "exec"):
            # The last is in Fly.io's reference and its Go SDK.
            assert query <= {"cmd", "path", "stdin", "tty", "rows", "cols", "max_run_after_disconnect"}, query
        else:
            assert not query and not body, request
