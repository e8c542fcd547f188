"""A replay in fixed memory against the function that was traced, on other inputs than it was laid out with."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from offline_rl.tracing.graphs import trace
from offline_rl.tracing.lowering import lowered
from offline_rl.tracing.replay import Replay, Scratch


def changes_a_view(x, y):
    total = torch.zeros_like(x)
    total[:2] += y[1:3]
    total[:, 0].mul_(3)
    return [total, total.t() * 2]


def changes_a_constant(x, y):
    counts = torch.tensor([1.0, 2.0, 3.0, 4.0])
    counts += x[0]
    return [counts, torch.ones(4).masked_fill_(y[0] > 0, 5)]


def reads_itself_transposed(x, y):
    square = x[:4] * y[:4]
    return [square + square.t()]


def keeps_a_view_for_long(x, y):
    row = (x * 2)[1]
    return [((x + 1).tanh() * (y - 1)).exp() + row, row]


def mixes_types(x, y):
    mask, whole = x > y, (x * 3).long()
    doubles = [x.double() / 3, x.double() * y, x * y.double().sum()]
    return [mask * x, mask + 1, mask + mask, mask / 2, whole / 2, whole * 0.1, whole**2, mask == 1, 1 - x, *doubles]


def leaves_the_numbers(x, y):
    holes = x.log()
    return [x / (y * 0), holes.clamp(-1, 0), holes.relu(), holes.minimum(y), torch.where(holes > 0, holes, y), x * 1e38]


def has_keywords(x, y):
    rounded = x.div(y, rounding_mode="floor")
    scaled = [x.add(y, alpha=0.3), torch.rsub(x, 1, alpha=2), torch.ops.aten.add.Scalar(x, 2, 3)]
    return [*scaled, rounded, x.clamp(max=y), x.sum(dtype=torch.float64)]


def has_several_results(x, y):
    (values, places), (a, b) = x.max(1), (x * y).chunk(2, 1)
    return [values * 2, places, a * b, x.sort(0)[0] + 1, *torch.var_mean(y, 0), *(x + y).unbind()]


def draws(x, y):
    torch.rand(3)
    return [functional.dropout(x, 0.5), torch.randn_like(y), torch.empty_like(x).exponential_(), torch.randperm(5)]


def differentiates(x, y):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        hidden = functional.layer_norm(x @ y.t(), [6]).relu()
        return [*torch.autograd.grad(functional.huber_loss(hidden.softmax(1), y @ y.t()), x)]


def changes_shapes(x, y):
    product = x * y
    before = product + 1
    return [before, product.t_().unsqueeze_(0) * 2, x[0] @ y.t()]


def attends(x, y):
    keys = functional.embedding(x.argmax(1), y)[None, None]
    mixed = functional.scaled_dot_product_attention(x[None, None], keys, keys, is_causal=True)
    return [functional.max_pool2d(functional.conv2d(functional.gelu(mixed), y[None, None, :2, :2]), 2)]


def reduces(x, y):
    block = x[:, None] * y
    sums = [block.sum(axes, keepdim=keeps) for axes in (0, 1, -1, (0, 1), (2, 1), (0, 2)) for keeps in (False, True)]
    return [*sums, block.mT.mean(0), x.mean(), x[:, :1].mean(1), x[0, 0].sum(), x[:0].sum(0), x.t().mean(-1) ** 1]


def changes_what_it_multiplied_by_one(x, y):
    product = x * y
    same, later = product[1:] * 1, (x + y) * 1
    product.add_(1), later.mul_(2)
    return [same, product, later, x + y]


def multiplies_long_vectors(x, y):
    wide = (x.flatten()[:, None] * y.flatten()).repeat(2, 4, 4) / 96
    column = wide[:, :, :1]
    return [torch.baddbmm(x[:2, None, :1], wide, column), wide.mT.bmm(column), column.bmm(column.mT)]


def activates(x, y):
    layers = nn.Sigmoid(), nn.SiLU(), nn.ELU(0.5), nn.SELU(), nn.CELU(2.0), nn.GELU("tanh"), nn.GELU()
    layers += nn.LeakyReLU(), nn.LeakyReLU(2.0), nn.ReLU(), nn.ReLU(inplace=True)
    return [layer((x * y.exp() ** 4).t()) for layer in layers]  # from almost 0 to beyond where `exp` overflows


def has_a_large_layer(x, y):
    hidden = (x.flatten()[:, None] * y.flatten().exp()).repeat(16, 2).tanh()
    return [hidden, hidden.t().mm(hidden[:, :3]) / len(hidden)]


def gives_back_an_input(x, y):
    return [x, y.t(), x.expand(2, 6, 4).reshape(12, 4), x[:0] * 2]


FUNCTIONS = [
    *(changes_a_view, changes_a_constant, reads_itself_transposed, keeps_a_view_for_long, mixes_types),
    *(leaves_the_numbers, has_keywords, has_several_results, draws, differentiates, gives_back_an_input),
    *(changes_shapes, attends, reduces, changes_what_it_multiplied_by_one, multiplies_long_vectors),
    *(activates, has_a_large_layer),
]


def inputs(seed):
    return list(torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(seed)).clone().unbind())


def assert_same(found, expected, tolerance=1e-5):
    torch.testing.assert_close(list(found), list(expected), rtol=tolerance, atol=tolerance, equal_nan=True)


def replay_of(function, scratch=None):
    return Replay(lowered(trace(function, inputs(0)), inputs(0)), scratch or Scratch())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", FUNCTIONS)
def test_it_gives_what_the_function_gives(function):
    replay, pairs = replay_of(function), []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        expected = function(*inputs(seed))
        torch.manual_seed(seed)
        pairs.append((replay(inputs(seed)), expected))
    for found, expected in pairs:  # later calls have left the earlier results alone
        assert_same(found, expected)


@pytest.mark.parametrize("function", [differentiates, attends, reduces, multiplies_long_vectors, has_a_large_layer])
def test_the_first_call_gives_the_bits_of_later_ones(function):
    replay = replay_of(function)
    assert_same(replay(inputs(1)), replay(inputs(1)), tolerance=0)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (nn.GELU, (6, 4)),
        (nn.Mish, (6, 4)),
        (lambda: nn.LayerNorm(4), (2, 3, 4)),
        (lambda: nn.LayerNorm((3, 4), bias=False), (2, 3, 4)),
        (lambda: nn.LayerNorm(24, elementwise_affine=False), (1, 24)),
        (lambda: nn.LogSoftmax(-1), (6, 4)),
        (lambda: nn.Conv1d(2, 3, 3, padding=1), (3, 2, 4)),
        (lambda: nn.Conv1d(2, 4, 2, stride=2, dilation=3, groups=2, bias=False), (1, 2, 12)),
        (lambda: nn.Conv2d(1, 2, (2, 3), padding=(0, 2)), (2, 1, 3, 4)),
        (lambda: nn.ConvTranspose1d(2, 3, 3, stride=2), (3, 2, 4)),
    ],
)
def test_a_small_layer_and_its_gradients_are_rewritten_and_stay_the_same(make, shape):
    torch.manual_seed(0)
    layer = make()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)

    def function(x, y):
        x = (x * y.exp() * 5).view(shape).requires_grad_()  # from almost 0 to far beyond where activations level off
        result = layer(x)
        weights = torch.linspace(-1, 2, result.numel()).view_as(result)
        return [result.detach(), *torch.autograd.grad(result, [x, *layer.parameters()], weights)]

    replay = replay_of(function)
    assert not any("backward" in str(node.target) for node in replay.traced.graph.nodes)
    for seed in (1, 2, 3):
        assert_same(replay(inputs(seed)), function(*inputs(seed)), tolerance=1e-4)


def test_replays_that_share_memory_do_not_disturb_each_other():
    scratch, functions = Scratch(), [each for each in FUNCTIONS if each is not draws]
    replays = [replay_of(function, scratch) for function in functions]
    for seed in (1, 2, 3):
        for replay, function in zip(replays, functions):
            assert_same(replay(inputs(seed)), function(*inputs(seed)))


def test_a_long_chain_needs_memory_for_one_link():
    def chain(x, y):
        for _ in range(50):
            x = (x + y).tanh()
        return [x]

    Replay(trace(chain, inputs(0)), scratch := Scratch())(inputs(1))
    assert sum(map(len, scratch.blocks.values())) == 1


def test_it_follows_weights_that_change_or_move():
    layer = nn.Linear(4, 4)
    replay = replay_of(lambda x, y: [layer(x) + y])
    for change in (lambda: None, lambda: layer.weight.data.mul_(2), lambda: setattr(layer.bias, "data", torch.ones(4))):
        change()
        x, y = inputs(1)
        assert_same(map(torch.from_numpy, replay.on_arrays([y.numpy(), x.numpy()])), [layer(y).detach() + x])
        assert_same(replay([x, y]), [layer(x).detach() + y])


def test_running_statistics_move_once_a_call():
    ours, plain = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    replay = replay_of(lambda x, y: [ours(x) + y])
    plain(inputs(0)[0])
    for seed in (1, 2, 3):
        replay(inputs(seed)), plain(inputs(seed)[0])
    assert_same(ours.buffers(), plain.buffers())
