"""A job as far as its GPUs go. As a process, it reads one JSON request a line, and answers with one JSON line."""

import json
import logging
import os
import sys
from dataclasses import asdict

from shardrun import devices
from shardrun.errors import UsageError

choices = []


class Notices(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def choose(gpus=None, require_gpu=False, grant=None):
    notices = Notices()
    logging.getLogger("shardrun").handlers = [notices]
    try:
        request = devices.parse_gpus(gpus) if gpus else None
        answer = devices.choose_devices(request, require_gpu=require_gpu, grant=devices.Grant(**grant or {}))
    except UsageError as error:
        return {"error": str(error)}
    if isinstance(answer, devices.Busy):
        return {"busy": answer.message}
    choices.append(answer)
    return {
        "devices": [asdict(device) for device in answer.devices],
        "pins": [device.pin for device in answer.devices],
        "notices": notices.messages,
    }


def release():
    choices[-1].release()


def sample():
    return [devices.sample(device) for device in choices[-1].devices]


def survey():
    return asdict(devices.survey())


def become(uid, umask):
    """Change user, having first loaded what the new one may not be able to read."""
    import filelock  # noqa: F401
    import psutil  # noqa: F401

    choose("0")
    release()
    os.umask(umask)
    os.setgid(uid)
    os.setuid(uid)


def setenv(**variables):
    os.environ.update(variables)


if __name__ == "__main__":
    for line in sys.stdin:
        function, arguments = json.loads(line)
        print(json.dumps(globals()[function](**arguments)), flush=True)
