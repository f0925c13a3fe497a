"""Ansible's way into a lab node, which has no SSH. A file holds the command that enters it, while it is on."""

import json
import shlex
import subprocess
from pathlib import Path

from ansible.errors import AnsibleConnectionFailure
from ansible.plugins.connection import ConnectionBase

DOCUMENTATION = """
name: lab
short_description: Runs commands in a lab node
options:
  entrance:
    description: The file with the command.
    vars: [{name: lab_entrance}]
"""


class Connection(ConnectionBase):
    transport = "lab"
    has_pipelining = True

    def _connect(self):
        return self

    def exec_command(self, cmd, in_data=None, sudoable=True):
        argv = [*json.loads(Path(self.get_option("entrance")).read_text()), cmd]
        done = subprocess.run(argv, input=in_data or b"", capture_output=True, check=False)
        if done.returncode < 0 or done.stderr.startswith(b"nsenter:"):
            raise AnsibleConnectionFailure("the node is off")
        return done.returncode, done.stdout, done.stderr

    def put_file(self, in_path, out_path):
        self.exec_command(f"cat >{shlex.quote(out_path)}", Path(in_path).read_bytes())

    def fetch_file(self, in_path, out_path):
        Path(out_path).write_bytes(self.exec_command(f"cat {shlex.quote(in_path)}")[1])

    def close(self):
        pass
