"""A real Jupyter kernel with ddplab loaded."""

import os
import textwrap

from jupyter_client.manager import start_new_kernel


class Kernel:
    def __init__(self, **environ):
        self.manager, self.client = start_new_kernel(env=os.environ | environ)
        self.run("%load_ext ddplab\nimport ddplab, os, time, torch, torch.distributed as dist")

    def start(self, source):
        self.request = self.client.execute(textwrap.dedent(source).strip(), stop_on_error=False)

    def messages(self, live=False):
        while True:
            message = self.client.get_iopub_msg(timeout=120)
            if message["parent_header"].get("msg_id") == self.request:
                if message["content"].get("execution_state") == "idle":
                    return
                if live or message["msg_type"] != "update_display_data":
                    yield message["content"]

    def finish(self):
        """All that the cell shows, by MIME type."""
        shown = {}
        for content in self.messages():
            parts = dict(content.get("data", {}))
            parts["stream"] = content.get("text", "")
            parts["error"] = "".join([content.get("ename", ""), *content.get("traceback", [])])
            for kind, text in parts.items():
                shown[kind] = shown.get(kind, "") + str(text)
        return shown

    def run(self, source):
        self.start(source)
        return self.finish()

    def value(self, expression):
        return self.run(f"print(repr({expression}))")["stream"].strip()

    def live_until(self, text):
        return next(
            shown
            for content in self.messages(live=True)
            if text in (shown := content.get("data", {}).get("text/html", ""))
        )

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
