"""Monitor a Ray cluster's nodes, verify their library versions, and request more nodes from the autoscaler."""

import math
import time
from collections.abc import Callable

import ray
from ray.autoscaler.sdk import request_resources
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from autonode.errors import InputError
from autonode.execution import ray_compat
from autonode.execution.resources import ResourceDemand, Slot, allocate_slots

_DEFAULT_REQUEST_LIMITS = {"GPU": 16, "CPU": 64}
_REQUEST_INTERVAL_SECONDS = 10  # the autoscaler polls every 5 s
_PROBE_TIMEOUT_SECONDS = 60


class ClusterMonitor:
    """The scheduler's `Cluster`, on Ray. Construction waits for the probes of the current nodes.

    Args:
        demand: The search's resource limits.
        is_private: The only node is the driver's own machine and environment, so no versions are compared.
    """

    def __init__(self, demand: ResourceDemand, is_private: bool) -> None:
        self._demand, self._is_private = demand, is_private
        self._pending_probes: dict[str, ray.ObjectRef] = {}  # by node id
        self._probed_resources: dict[str, dict[str, float]] = {}  # by id of a verified node: what Ray does not report
        self._driver_versions = {} if is_private else _create_probe()(False)[0]
        self._request_count, self._last_request_time = 0, -math.inf
        self.lost_node_ids: set[str] = set()
        self.poll_slots(_PROBE_TIMEOUT_SECONDS)

    def poll_slots(self, timeout_seconds: float = 0) -> list[Slot]:
        """Return the slots of the live, verified nodes, after waiting up to `timeout_seconds` for pending probes.

        Raises:
            InputError: If a node's versions differ from the driver's.
        """
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")}
        self.lost_node_ids = self._probed_resources.keys() - nodes.keys()
        for node_id, node in nodes.items():
            if node_id not in self._probed_resources and node_id not in self._pending_probes:
                self._start_probe(node_id, has_gpus="GPU" in node["Resources"])
        for node_id in self._wait_for_probes(timeout_seconds):
            try:
                versions, resources = ray.get(self._pending_probes.pop(node_id))
            except ray.exceptions.RayError:  # the node has died, or the next poll probes it again
                continue
            if node_id in nodes:
                self._check_versions(nodes[node_id]["NodeManagerAddress"], versions)
            self._probed_resources[node_id] = resources
        verified_ids = [node_id for node_id in nodes if node_id in self._probed_resources]
        node_resources = [nodes[node_id]["Resources"] | self._probed_resources[node_id] for node_id in verified_ids]
        return allocate_slots(node_resources, self._demand)

    def request_scale_up(self) -> None:
        """Request more resources. The autoscaler ignores a request that it cannot meet in full, so the sizes rotate."""
        if self._is_private or time.monotonic() - self._last_request_time < _REQUEST_INTERVAL_SECONDS:
            return
        requests = self._list_requests() or [("CPU", 0)]
        resource, count = requests[self._request_count % len(requests)]
        request_resources(bundles=[{resource: 1}] * count)
        self._request_count, self._last_request_time = self._request_count + 1, time.monotonic()

    def close(self) -> None:
        if self._request_count:
            request_resources()  # a request would outlive the search, and keep its nodes running

    def _list_requests(self) -> list[tuple[str, int]]:
        """Return (resource, total count) pairs that add 1, 4, 16, ... up to the limit, alternating GPU and CPU."""
        cluster_resources, ranked_requests = ray.cluster_resources(), []
        for resource, limit in (("GPU", self._demand.max_gpus), ("CPU", self._demand.max_cpus)):
            max_count = int(_DEFAULT_REQUEST_LIMITS[resource] if limit == math.inf else limit)
            current_count = int(cluster_resources.get(resource, 0))
            counts = {min(current_count + 4**power, max_count) for power in range(8) if current_count < max_count}
            ranked_requests += [(rank, resource, count) for rank, count in enumerate(sorted(counts))]
        return [(resource, count) for _, resource, count in sorted(ranked_requests, key=lambda request: request[0])]

    def _start_probe(self, node_id: str, has_gpus: bool) -> None:
        if self._is_private:
            self._probed_resources[node_id] = _create_probe()(True)[1] if has_gpus else {}
        else:
            strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
            probe = ray.remote(_create_probe()).options(num_cpus=0, scheduling_strategy=strategy)
            self._pending_probes[node_id] = probe.remote(has_gpus)

    def _wait_for_probes(self, timeout_seconds: float) -> list[str]:
        """Return the ids of the nodes whose probes have finished."""
        pending = list(self._pending_probes.values())
        finished = ray.wait(pending, num_returns=len(pending), timeout=timeout_seconds)[0] if pending else []
        return [node_id for node_id, probe in self._pending_probes.items() if probe in finished]

    def _check_versions(self, node_address: str, versions: dict[str, str]) -> None:
        differences = [
            f"{name} {versions[name]}, not {expected}"
            for name, expected in self._driver_versions.items()
            if versions[name] != expected
        ]
        if differences:
            raise InputError(
                f"The node {node_address} differs from this machine: it has {'; '.join(differences)}. "
                "Install the same versions on every node."
            )


def _create_probe() -> Callable[[bool], tuple[dict[str, str], dict[str, float]]]:
    """Return a function that reports its node's package versions and GPU memory.

    It is nested and uses only built-in types, so it is pickled by value and also runs on a node without autonode.
    """
    read_gpu_memory = ray_compat.create_gpu_memory_probe()

    def probe_node(has_gpus: bool) -> tuple[dict[str, str], dict[str, float]]:
        import hashlib
        from importlib import metadata, util
        from pathlib import Path

        versions = {"autonode": "missing"}
        if (spec := util.find_spec("autonode")) and spec.origin:  # hashed, because commits share a version number
            paths = sorted(Path(spec.origin).parent.rglob("*.py"))
            code = b"".join(path.read_bytes().replace(b"\r", b"") for path in paths)
            versions["autonode"] = f"code {hashlib.sha256(code).hexdigest()[:8]}"
        for name in ("numpy", "numba", "torch", "scikit-learn", "lightgbm", "xgboost", "catboost"):
            installed = (each for alias in (name, f"{name}-cpu") for each in metadata.distributions(name=alias))
            versions[name] = next((each.version.partition("+")[0] for each in installed), "missing")
        gpu_memory = read_gpu_memory() if has_gpus else None
        return versions, {} if gpu_memory is None else {"gpu_memory": gpu_memory}

    return probe_node
