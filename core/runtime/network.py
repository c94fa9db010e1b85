"""Which of a node's network interfaces the workers talk over."""

import os
import sys

import psutil


def use_interface_of_ray_node() -> None:
    """Sets the interface unless the user has. gloo would take the host name's address, which may be 127.0.1.1."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return
    address = ray.util.get_node_ip_address()
    os.environ.setdefault("VLLM_HOST_IP", address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix
