"""Which of a node's network interfaces the workers talk over."""

import os
import sys

import psutil


def use_interface_of_ray_node() -> None:
    """Unless the user has chosen one. gloo would take the address of the host's name, which may be 127.0.1.1."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return
    address = ray.util.get_node_ip_address()
    os.environ.setdefault("VLLM_HOST_IP", address)
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign it is a prefix
