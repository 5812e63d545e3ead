"""Forks the ranks of a Gloo job on loopback."""

import multiprocessing
import os
import tempfile

import torch
import torch.distributed as dist


def run_on_ranks(function, world_size):
    """Return each rank's ``function(rank, barrier, directory)``. The barrier sends nothing over the network."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(world_size, timeout=600)

    def run_rank(rank, directory, sender):
        torch.set_num_threads(1)
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[rank::world_size] or cores)  # Otherwise a rank often wakes on its peer's core.
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{directory}/store", world_size=world_size, rank=rank)
        sender.send(function(rank, barrier, directory))
        barrier.wait()

    with tempfile.TemporaryDirectory() as directory:
        processes, receivers = [], []
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                processes.append(context.Process(target=run_rank, args=(rank, directory, sender)))
                processes[-1].start()
                sender.close()
                receivers.append(receiver)
            return [receiver.recv() for receiver in receivers]
        except BaseException:
            for process in processes:
                process.kill()
            raise
        finally:
            for process in processes:
                process.join()
