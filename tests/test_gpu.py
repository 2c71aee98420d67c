"""CUDA tensors, which travel through host memory. The ranks share one GPU."""

import horovod.torch as hvd
import pytest
import torch
from support.torch_models import batch, compare, network
from support.zero import Network, stages, zero
from support.zero import compare as compare_sharded
from torch import nn, optim
from torch.testing import assert_close

import hvrun

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="These tests need a CUDA device."),
]
transports = pytest.mark.parametrize("transport", ["shm", "gloo"])


@transports
def test_collectives_keep_the_device(on_ranks, transport):
    def main():
        rank = hvd.rank()
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64):
            ones = torch.ones(4, 1000, dtype=dtype, device="cuda")
            own = ones * (rank + 1)
            assert_close(hvd.allreduce(own, op=hvd.Sum), ones * 3)
            assert_close(hvd.allgather(own), torch.cat([ones, ones * 2]))
            assert_close(hvd.broadcast(own, 1), ones * 2)
            assert_close(hvd.alltoall(own), torch.cat([ones[:2], ones[:2] * 2]))
            assert_close(hvd.reducescatter(own, op=hvd.Sum), ones[:2] * 3)
            hvd.synchronize(hvd.allreduce_async_(own, op=hvd.Sum))
            assert_close(own, ones * 3)
        leaf = torch.ones(2, device="cuda", requires_grad=True)
        (hvd.allreduce(leaf) * (rank + 1)).sum().backward()
        assert_close(leaf.grad, torch.full_like(leaf, 1.5))
        with pytest.raises(hvd.HorovodInternalError, match=r"on cuda\n.*on cpu"):
            hvd.allreduce(torch.ones(1, device="cpu" if rank else "cuda"))
        with pytest.raises(hvd.HorovodInternalError, match="mixes tensors on cpu and cuda"):
            hvd.grouped_allreduce([torch.ones(1), leaf])

    on_ranks(2, main, transport)


@transports
def test_training_matches_one_process(on_ranks, transport):
    def train(wrap, ranks):
        distributed = wrap is hvd.DistributedOptimizer
        norm = (hvd.SyncBatchNorm if distributed else nn.BatchNorm1d)(4)
        model = nn.Sequential(norm, network(seed=ranks[0])).double().cuda()
        optimizer = wrap(optim.Adam(model.parameters(), 0.01), model.named_parameters())
        scaler = torch.amp.GradScaler("cuda")
        for index in range(4):
            if distributed and index in (0, 2):
                hvd.broadcast_parameters(model.state_dict(), 0)
                hvd.broadcast_optimizer_state(optimizer, 0)
            inputs, targets = map(torch.cat, zip(*(batch(r, index) for r in ranks), strict=True))
            optimizer.zero_grad()
            scaler.scale(nn.functional.mse_loss(model(inputs.cuda()), targets.cuda())).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        return model

    on_ranks(3, lambda: compare(train, tolerance=1e-8), transport)


@stages
@pytest.mark.parametrize("size", [1, 2])  # NCCL, and Gloo since the two share the GPU
@pytest.mark.parametrize("kind", ["plain", "offload", "bf16", "fp16"])
def test_zero_matches_one_process(on_ranks, stage, size, kind, tmp_path):
    def train(way):
        for until in (2, 4):
            model = Network(seed=until - 2).cuda()
            optimizer = way.wrap(optim.SGD(model.parameters(), 0.1, momentum=0.9))
            checkpoints = hvrun.Checkpoints(tmp_path / type(way).__name__)
            for index in range(checkpoints.restore(model=model, optimizer=optimizer) or 0, until):
                optimizer.zero_grad()
                way.loss(lambda x, head, model=model: model(x.cuda()).cpu(), index).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
            checkpoints.save(until, model=model, optimizer=optimizer)
        return model

    def main():
        compare_sharded(train, tolerance=0.005 if "16" in kind else 1e-5)
        return torch.distributed.get_backend()

    section = (
        {"offload_optimizer": {"device": "cpu", "pin_memory": True}} if kind == "offload" else {}
    )
    half = {"bf16": {"enabled": True}, "fp16": {"enabled": True, "initial_scale_power": 8}}
    config = zero(stage, section, **{kind: half[kind]} if kind in half else {})
    backends = on_ranks(size, main, env=config, startup_env={"DS_ACCELERATOR": "cuda"})
    assert backends[0] == ("nccl" if size == 1 else "gloo")
