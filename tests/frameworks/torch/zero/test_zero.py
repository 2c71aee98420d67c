"""Under ZeRO, on real DeepSpeed, a Horovod script trains as one process would."""

import contextlib
import copy
import io
import pickle
import random

import horovod.torch as hvd
import pytest
import torch
from support.zero import Alone, Network, Sharded, assert_close, compare, rows, stages, steps, zero
from torch import nn, optim
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

HAS_FUSED = torch.__version__ >= "2.4"  # on the CPU
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


@stages
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.simulated_too
def test_a_horovod_script_matches_one_process(on_ranks, stage, size):
    def train(way):
        model = Network(seed=hvd.rank() if isinstance(way, Sharded) else 0)
        decayed = [p for p in model.parameters() if p.ndim > 1]
        others = [p for p in model.parameters() if p.ndim <= 1]
        groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "lr": 0.02}]
        optimizer = way.wrap(optim.AdamW(groups, 0.01, weight_decay=0), model.named_parameters())
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
        norms = []
        for index in range(8):
            (10 * way.loss(model, index)).backward()
            if index % 3 == 2 or index == 7:
                norms.append(clip_grad_norm_(model.parameters(), 5.0))
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
        assert min(norms) > 5
        return model.state_dict(), optimizer.state_dict()["state"], torch.stack(norms) / 100

    on_ranks(size, lambda: compare(train), env={"HVRUN_ZERO": str(stage)})


@pytest.mark.parametrize("stage", [1, 2])
def test_the_first_update_does_not_hold_the_weights_twice(on_ranks, stage):
    def main():
        from torch.multiprocessing.reductions import StorageWeakRef

        class Sgd(optim.SGD):
            def step(self):
                super().step()
                freed[:] = [each.expired() for each in originals]

        model, freed = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), []
        originals = [StorageWeakRef(p.untyped_storage()) for p in model.parameters()]
        optimizer = hvd.DistributedOptimizer(Sgd(model.parameters(), 0.1))
        loss = model(torch.ones(1, 4)).sum()
        loss.backward()
        optimizer.step()
        assert freed == [True] * 4

    on_ranks(2, main, env=zero(stage))


@stages
def test_it_is_deepspeed_that_holds_a_share_of_everything(on_ranks, stage):
    def main():
        import gc

        import deepspeed

        model = nn.Sequential(nn.Linear(600, 600), nn.Linear(600, 600))

        class Adam(optim.Adam):
            def step(self):
                super().step()
                shapes[:] = [sum(state["exp_avg"].numel() for state in self.state.values())]

        shapes = []
        optimizer = hvd.DistributedOptimizer(Adam(model.parameters()))
        model(torch.ones(1, 600)).sum().backward()
        optimizer.step()
        engines = [x for x in gc.get_objects() if type(x) is deepspeed.DeepSpeedEngine]
        [engine] = [each for each in engines if not getattr(each, "_destroyed", False)]
        assert (engine.zero_optimization_stage(), engine.global_steps) == (stage, 1)
        assert torch.distributed.get_backend() == "gloo"
        model.to("cpu").load_state_dict(model.state_dict())  # these gather nothing for long
        with torch._C.DisableTorchFunctionSubclass():  # or the parameter would be gathered
            assert model[0].weight.data.numel() == (0 if stage == 3 else 360_000)
        return shapes

    assert on_ranks(2, main, env={"HVRUN_ZERO": str(stage)}) == [[360_600]] * 2


@stages
@pytest.mark.parametrize("section", [{}, OFFLOAD], ids=["", "offload"])
@pytest.mark.slow_but_first
@pytest.mark.exhaustive
def test_random_loops_match_one_process(on_ranks, stage, section):
    def train(way, seed):
        dice, model = random.Random(seed), Network()
        make = dice.choice(
            [
                lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1, nesterov=True),
                lambda p: optim.Adagrad(p, 0.05, initial_accumulator_value=0.1),
                lambda p: optim.NAdam(p, 0.01, eps=1e-3, weight_decay=0.1),
                lambda p: optim.RMSprop(p, 0.005, eps=1e-3, centered=True, foreach=True),
                lambda p: optim.Adam(p, 0.01, eps=1e-3, amsgrad=True, fused=HAS_FUSED),
            ]
        )
        model.body[0].requires_grad_(dice.random() < 0.5)
        optimizer = way.wrap(make(model.parameters()))
        for step in range(4):
            model.body[0].requires_grad_(step > 0 or model.body[0].bias.requires_grad)
            dice.choice([optimizer, model]).zero_grad(set_to_none=dice.random() < 0.7)
            for index in range(dice.randint(1, 3)):
                choice = dice.randrange(2)
                by_rank = stage < 3 and dice.random() < 0.5
                head = (lambda rank: rank % 2) if by_rank else (lambda _, choice=choice: choice)
                way.loss(model, 10 * step + index, head).backward()
                dice.choice(
                    [
                        lambda: None,
                        lambda: clip_grad_norm_(model.parameters(), 0.5),
                        lambda: clip_grad_norm_(model.body.parameters(), 0.05, float("inf")),
                        lambda: clip_grad_value_(model.parameters(), 0.1),
                        lambda: model.body.zero_grad(),
                        lambda: model.gain.grad.data.mul_(2),
                    ]
                )()
            optimizer.step()
        return model

    def main():
        for seed in range(4 * bool(section), 4 * bool(section) + 4):
            compare(lambda way, seed=seed: train(way, seed))

    on_ranks(3, main, env=zero(stage, section))


@stages
@pytest.mark.parametrize("section", [{}, OFFLOAD], ids=["", "offload"])
@pytest.mark.slow_but_first
def test_grad_scaler_skips_a_step_on_all_ranks(on_ranks, stage, section):
    def train(way):
        model, scaler = Network(), torch.amp.GradScaler("cpu", init_scale=256.0)
        optimizer = way.wrap(optim.SGD(model.parameters(), 0.1))
        for index in range(4):
            optimizer.zero_grad()
            overflows = index == 1 and (isinstance(way, Alone) or hvd.rank() == 1)
            scaler.scale(way.loss(model, index) * (1e38 if overflows else 1)).backward()
            if index % 2 == 0:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 128
        return model

    on_ranks(2, lambda: compare(train), env=zero(stage, section))


@stages
def test_two_models_a_closure_and_sums(on_ranks, stage):
    def train(way):
        critic, maker = Network(), nn.Linear(5, 5)
        mine = isinstance(way, Sharded)
        rate = 0.02 if mine else 0.02 * hvd.size()
        for_critic = way.wrap(optim.SGD(critic.parameters(), rate), op=hvd.Sum)
        for_maker = way.wrap(optim.Adam(maker.parameters(), 0.01))
        for index in range(3):
            critic.zero_grad()  # of what the maker's pass has left
            for_critic.step(lambda index=index: way.loss(critic, index).backward())
            maker.zero_grad()
            way.loss(lambda inputs, head: critic(maker(inputs)), index).backward()
            for_maker.step()
        return critic.state_dict(), maker.state_dict()

    on_ranks(2, lambda: compare(train), env=zero(stage))


@pytest.mark.parametrize("stage", [1, 2])
def test_loops_that_only_replicated_weights_allow(on_ranks, stage):
    """Weights in the loss, changed by hand or used twice; and a rank that skips a pass."""

    def train(way):
        model = Network()
        optimizer = way.wrap(optim.SGD(model.parameters(), 0.05, momentum=0.9))

        def twice(inputs, head):
            inputs = inputs.clone().requires_grad_()
            return sum(checkpoint(model, inputs * k, use_reentrant=True) for k in (1, 2))

        for index in range(3):
            optimizer.zero_grad()
            (way.loss(twice, index) + model.heads[1].weight.square().sum()).backward()
            if isinstance(way, Alone) or hvd.rank() == 0:
                (model.gain * (hvd.size() if isinstance(way, Sharded) else 1)).backward()
            optimizer.step()
            model.body[0].weight.data.clamp_(-0.2, 0.2)
            model.body[0].bias.data = model.body[0].bias.data.clamp(-0.2, 0.2)
        optimizer.zero_grad()
        model.gain.grad = torch.tensor(3.0)
        optimizer.step()
        return model.double()

    on_ranks(2, lambda: compare(train), env=zero(stage))


@stages
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow_but_first
def test_half_precision_under_a_float32_loop(on_ranks, stage, precision):
    def train(way):
        model = Network()
        trained = [p for p in model.parameters() if p is not model.heads[0].bias]
        optimizer = way.wrap(optim.SGD(trained, 5e4))
        for index in range(4):
            optimizer.zero_grad()
            loss = 1e-6 * way.loss(model, index)  # its gradient is lost in float16, unless scaled
            assert f"{loss:.1f}" == "0.0"
            loss.backward()
            assert model.heads[0].bias.grad.abs() < 1e-4
            clip_grad_norm_(trained, 3e-6)
            optimizer.step()
        if isinstance(way, Sharded):
            assert model.gain.dtype == {"bf16": torch.bfloat16, "fp16": torch.half}[precision]
        return model

    tolerance = {"bf16": 0.005, "fp16": 0.002}[precision]
    on_ranks(2, lambda: compare(train, tolerance), env=zero(stage, **{precision: {"enabled": 1}}))


@stages
@pytest.mark.parametrize("then", ["train", "barrier"])
@pytest.mark.slow_but_first
def test_rank_0_alone_may_save_as_horovod_scripts_do(on_ranks, stage, then):
    def main():
        def fresh(way, seed=0):
            model = Network(seed)
            return model, way.wrap(optim.Adam(model.parameters(), 0.01))

        model, optimizer = fresh(Sharded())
        steps(Sharded(), model, optimizer, range(2))
        file = io.BytesIO()
        if hvd.rank() == 0:
            torch.save([model.state_dict(), optimizer.state_dict()], file)
        if then == "barrier":
            hvd.barrier()
        steps(Sharded(), model, optimizer, range(2, 4))
        expected = steps(Alone(), *fresh(Alone()), range(4)).state_dict()
        assert_close(model.state_dict(), expected)

        model, optimizer = fresh(Sharded(), seed=1)
        if hvd.rank() == 0:
            file.seek(0)
            for target, state in zip([model, optimizer], torch.load(file), strict=True):
                target.load_state_dict(state)
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
        assert optimizer.state_dict()["state"][0]["step"] == 2
        hvd.barrier()
        assert_close(steps(Sharded(), model, optimizer, range(2, 4)).state_dict(), expected)

    on_ranks(2, main, env=zero(stage))


@stages
@pytest.mark.slow
def test_weights_can_be_set_and_given_to_a_new_optimizer(on_ranks, stage):
    def train(way):
        model = Network()
        optimizer = way.wrap(optim.Adam(model.parameters(), 0.01))
        best = copy.deepcopy(steps(way, model, optimizer, range(1)).state_dict())
        steps(way, model, optimizer, range(1, 3)).load_state_dict(best)
        steps(way, model, optimizer, range(3, 4))
        return steps(way, model, way.wrap(optim.SGD(model.parameters(), 0.1)), range(2))

    on_ranks(2, lambda: compare(train), env=zero(stage))


@pytest.mark.parametrize("stage", [2, 3])
def test_layers_that_need_care_come_back_as_they_were(on_ranks, stage):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.convolution = nn.BatchNorm2d(2, momentum=0.01), nn.Conv2d(2, 4, 2)
            layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
            self.encoder = nn.TransformerEncoder(layer, 1)

        def forward(self, images):
            tokens = self.convolution(self.norm(images)).flatten(2).transpose(1, 2)
            return self.encoder(tokens, src_key_padding_mask=torch.arange(4).expand(2, 4) > 2)

    def main():
        model = Mixed().to(memory_format=torch.channels_last)
        model.norm.running_mean.fill_(8)
        optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()))
        images = torch.full((2, 2, 3, 3), 10.0)
        for _ in range(2):
            optimizer.zero_grad()
            model.train()(images).sum().backward()
            optimizer.step()
            with torch.inference_mode():
                model.eval()(images)
        hvd.shutdown()
        assert_close(model.norm.running_mean, torch.full([2], 10 - 2 * 0.99**2), 1e-5)
        for own, fresh in zip(model.modules(), Mixed().modules(), strict=True):
            assert vars(own).keys() - {"_compiled_call_impl"} == vars(fresh).keys()
        assert pickle.loads(pickle.dumps(model.norm))(images).dtype == torch.float32

    on_ranks(2, main, env=zero(stage, bf16={"enabled": True}))


def test_replicated_weights_pickle_at_their_own_size(on_ranks):
    def main():
        model = nn.Sequential(*(nn.Linear(50, 50) for _ in range(8)))
        before = len(pickle.dumps(model))
        optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()))
        model(torch.ones(50)).sum().backward()
        optimizer.step()
        assert len(pickle.dumps(model)) < 1.05 * before
        assert torch.equal(copy.deepcopy(model)[0].weight, model[0].weight)
        state = pickle.loads(pickle.dumps(optimizer)).state_dict()["state"]
        assert state[0]["exp_avg"].shape == (50, 50)

    on_ranks(2, main, env=zero(2))


@stages
def test_horovods_way_to_accumulate_and_clip(on_ranks, stage):
    def train(way):
        model, is_sharded = Network(), isinstance(way, Sharded)
        optimizer = way.wrap(optim.SGD(model.parameters(), 0.5, momentum=0.9))
        if is_sharded:
            optimizer.set_backward_passes_per_step(2)
        for index in range(0, 6, 2):
            optimizer.zero_grad()
            optimizer.step()  # with no gradients, not even the momentum moves the weights
            for each in (index, index + 1):
                way.loss(model, each).backward()
            if is_sharded:
                optimizer.synchronize()
            assert clip_grad_norm_(model.parameters(), 0.1) > 0.1
            with optimizer.skip_synchronize() if is_sharded else contextlib.nullcontext():
                optimizer.step()
        return model

    on_ranks(2, lambda: compare(train), env=zero(stage))


def test_optimizers_and_states_that_do_not_fit_are_refused(on_ranks):
    def main():
        def trained(parameters, way):
            optimizer = way.wrap(optim.Adam(parameters(model := Network())))
            steps(way, model, optimizer, [0])
            return optimizer

        sharded = trained(lambda model: model.parameters(), Sharded())
        backwards = trained(lambda model: list(model.parameters())[::-1], Alone())
        with pytest.raises(ValueError, match="shape"):
            sharded.load_state_dict(backwards.state_dict())
        with pytest.raises(ValueError, match=r"groups have \[4\] parameters"):
            sharded.load_state_dict(
                trained(lambda model: model.body.parameters(), Alone()).state_dict()
            )
        with pytest.raises(hvd.HorovodInternalError, match="same parameters in one order"):
            trained(lambda model: list(model.parameters())[:: 1 - 2 * hvd.rank()], Sharded())

    on_ranks(2, main, env=zero(2))


def test_what_cannot_be_sharded_is_refused(on_ranks):
    def main():
        def wrap(model, cls=optim.Adam, **options):
            return hvd.DistributedOptimizer(cls(model.parameters()), **options)

        for name in {"Adafactor", "LBFGS"} & set(dir(optim)):  # torch 2.3 has no Adafactor
            with pytest.raises(ValueError, match=f"{name} needs them whole"):
                wrap(Network(), getattr(optim, name))
        with pytest.raises(ValueError, match=r"float32 parameters, and some are torch\.float64"):
            wrap(Network().double())
        with pytest.raises(ValueError, match="Adasum"):
            wrap(Network(), op=hvd.Adasum)
        original = optim.Adam((model := Network()).parameters())
        optimizer = hvd.DistributedOptimizer(original)
        Sharded().loss(model, 0).backward()
        for misuse in (original.step, lambda: model.gain.grad + 1, lambda: model.gain.grad.item()):
            with pytest.raises(RuntimeError, match=r"p\.grad can't be used"):
                misuse()
        optimizer.step()
        with pytest.raises(RuntimeError, match="uses up the gradients"):
            clip_grad_norm_(model.parameters(), 1)
        Sharded().loss(model, 0).backward()
        with pytest.raises(RuntimeError, match=r"Call optimizer\.zero_grad\(\)"):
            optimizer.step()
        with pytest.raises(RuntimeError, match="can't gain parameters in the middle of a step"):
            optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
        optimizer.zero_grad()
        (Sharded().loss(model, 0) * torch.nan).backward()
        with pytest.warns(UserWarning, match="not finite, so ZeRO has skipped the step"):
            optimizer.step()
        wrap(model)
        with pytest.raises(RuntimeError, match="a newer one took its parameters"):
            optimizer.step()

    on_ranks(2, main, env=zero(2))


@pytest.mark.parametrize("stage", [2, 1, 3])
@pytest.mark.slow_but_first
def test_stepping_in_the_hooks_of_backward_works_only_at_stage_1(on_ranks, stage):
    def train(way):
        def step(parameter):
            optimizer.step()
            optimizer.zero_grad()

        model = Network()
        model.gain.register_post_accumulate_grad_hook(step)  # runs before hvrun's hook
        optimizer = way.wrap(optim.SGD(model.parameters(), 0.1))
        for parameter in (*model.body.parameters(), *model.heads.parameters()):
            parameter.register_post_accumulate_grad_hook(step)
        for index in range(3):
            way.loss(model, index).backward()
        return model

    def main():
        refusal = pytest.raises(RuntimeError, match=r"can't run in a hook of backward\(\)")
        with refusal if stage > 1 else contextlib.nullcontext():
            compare(train)

    on_ranks(2, main, env=zero(stage))


def test_stage_3_says_what_it_needs(on_ranks):
    def main():
        model = Network()
        optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()))
        with pytest.raises(RuntimeError, match=r"calls as model\(\.\.\.\)"):
            model.forward(rows(0)[0]).sum().backward()
        optimizer = hvd.DistributedOptimizer(optim.Adam(model.parameters()))
        steps(Sharded(), model, optimizer, range(1))
        optimizer.zero_grad()
        lone = r"rank 0   a call of the model\n  rank 1   optimizer.step\(\)\n.*every rank must"
        with pytest.raises(hvd.HorovodInternalError, match=lone):
            optimizer.step() if hvd.rank() else model(rows(0)[0])
        with pytest.raises(hvd.HorovodInternalError, match="same layers in the same order"):
            model(rows(0)[0], head=1 + hvd.rank())

    on_ranks(2, main, env=zero(3))
