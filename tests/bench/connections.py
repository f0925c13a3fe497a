"""How long the installed package takes to read the TCP connections of a node's pods."""

# A socket belongs to the namespace that it was made in, so one process can hold a connection for every pod.
TIME_READING = """
import ctypes, pathlib, socket, statistics, sys, time
from concurrent.futures import ThreadPoolExecutor
sys.path.append("/usr/lib/k3s-shutdownd")
from k3s_shutdownd.host.processes import sockets_of_pods
from k3s_shutdownd.host.procfs import all_processes

address, *uids = sys.argv[1:]
listener = socket.create_server((address, 0), backlog=1024)

def in_fresh_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()

def connect(path):
    with path.open("rb") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    return socket.create_connection(listener.getsockname(), 5)

def once():
    began = time.perf_counter()
    found = in_fresh_thread(sockets_of_pods, set(uids), all_processes())
    seconds = time.perf_counter() - began
    assert all(map(found.get, uids)), "not every pod shows its connection"
    return seconds

held = [in_fresh_thread(connect, path) for path in pathlib.Path("/run/netns").iterdir()]
times = [once() for _ in range(11)]
print(statistics.median(times), max(times))
"""


def reading_seconds(node):
    """The median and the worst, with one connection in each of the node's pods."""
    uids = " ".join(pod["metadata"]["uid"] for pod in node.lab.pods(node.name))
    node.put("/run/connections.py", TIME_READING)
    return tuple(map(float, node.sh(f"python3 -IBS /run/connections.py {node.ip} {uids}").split()))
