"""The two kinds of debug client: a notebook's, and an editor's."""

import itertools
import json
import socket


class Client:
    def __init__(self):
        self.numbers = itertools.count(1)

    def request(self, command, **arguments):
        response = self.attempt(command, **arguments)
        assert response["success"], response
        return response["body"]

    def attempt(self, command, **arguments):
        return self.exchange(
            {
                "seq": next(self.numbers),
                "type": "request",
                "command": command,
                "arguments": arguments,
            }
        )

    def start(self):
        self.request("initialize", adapterID="python")
        self.request("attach")
        self.request("configurationDone")
        return self

    def break_at(self, path, *lines, **more):
        self.request(
            "setBreakpoints",
            source={"path": str(path)},
            breakpoints=[{"line": line, **more} for line in lines],
        )

    def stopped(self):
        """Waits for a stop, and returns its frames."""
        self.stop = self.next_event("stopped")
        return self.frames()

    def frames(self):
        return self.request("stackTrace", threadId=self.stop["threadId"])["stackFrames"]

    def go(self, command):
        self.request(command, threadId=self.stop["threadId"])

    def step(self, command="next"):
        self.go(command)
        return self.stopped()

    def variables(self, frame):
        scope = self.request("scopes", frameId=frame["id"])["scopes"][0]
        found = self.request("variables", variablesReference=scope["variablesReference"])
        return {variable["name"]: variable["value"] for variable in found["variables"]}

    def evaluate(self, frame, expression):
        return self.request("evaluate", expression=expression, frameId=frame["id"], context="repl")[
            "result"
        ]


class NotebookClient(Client):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        kernel.debug_events.clear()

    def exchange(self, request):
        return self.kernel.control("debug_request", request)

    def next_event(self, name):
        events = self.kernel.debug_events
        while (event := self.kernel.until(lambda: events and events.pop(0)))["event"] != name:
            pass
        return event["body"]

    def run(self, code, *lines, **more):
        self.break_at(self.request("dumpCell", code=code)["sourcePath"], *lines, **more)
        return self.kernel.submit(code)


class EditorClient(Client):
    def __init__(self, port):
        super().__init__()
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.reader, self.events = self.socket.makefile("rb"), []

    def read(self):
        length = int(self.reader.readline().partition(b":")[2])
        self.reader.readline()
        return json.loads(self.reader.read(length))

    def exchange(self, request):
        body = json.dumps(request).encode()
        self.socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        while (message := self.read())["type"] == "event":
            self.events.append(message)
        return message

    def next_event(self, name):
        while (event := self.events.pop(0) if self.events else self.read())["event"] != name:
            pass
        return event["body"]

    def close(self):
        self.reader.close()
        self.socket.close()


def places(frames):
    return [(frame["name"], frame["line"]) for frame in frames]
