"""The benchmark's cloud row, done with each vendor's SDK. A function prints its peak memory in MiB.

A task makes a sandbox, sends the code, edits it, gets the patch and deletes the sandbox. The code
travels inside the one command, which is the fewest requests that the job can take.
"""

import base64
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor

TASKS = 20


def fan_out(task):
    code = base64.b64encode(subprocess.check_output(["git", "archive", "--format=tgz", "HEAD"])).decode()
    script = f"""set -e; mkdir /tmp/code; cd /tmp/code; echo {code} | base64 -d | tar -xz
        git init -q; git add -A; git -c user.name=a -c user.email=a@example.invalid commit -qm base
        echo edit >>README; git add -A; git diff --cached --binary"""
    with ThreadPoolExecutor(TASKS) as pool:
        assert all("+edit" in patch for patch in pool.map(lambda number: task(number, script), range(TASKS)))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def on_e2b():
    from e2b import Sandbox

    def task(_, script):
        with Sandbox.create() as sandbox:
            return sandbox.commands.run(script).stdout

    fan_out(task)


def on_daytona():
    from daytona import Daytona

    daytona = Daytona().v2

    def task(_, script):
        sandbox = daytona.create()
        patch = sandbox.exec(script).stdout
        sandbox.delete()
        return patch

    fan_out(task)


def on_sprites():
    from sprites import SpritesClient

    client = SpritesClient(os.environ["SPRITES_TOKEN"], base_url=os.environ["SPRITES_API_URL"])

    def task(number, script):
        patch = client.create_sprite(f"bench-{number}").command("sh", "-c", script).output()
        client.destroy_sprite(f"bench-{number}")
        return patch.decode()

    fan_out(task)


def on_modal():
    import modal

    app = modal.App.lookup("bench", create_if_missing=True)
    image = modal.Image.from_registry("debian:12").build(app)

    def task(_, script):
        sandbox = modal.Sandbox.create("sleep", "infinity", app=app, image=image)
        patch = sandbox.exec("sh", "-c", script).stdout.read()
        sandbox.terminate()
        return patch

    fan_out(task)
