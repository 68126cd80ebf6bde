"""Each built-in memory from its equations: dense, slow, and for one whole episode `x: [T, D]`."""

import math

import torch
from torch.nn import functional


def dense(layer, x, activation=lambda x: x):
    return activation(x @ layer.weight.T + layer.bias)


def recurrent(memory, x):
    for layer in memory.layers:
        state, outputs = layer.start[0], []
        for row in x:
            given = row @ layer.input_weight + layer.bias
            if memory.kind == "lstm":
                h, c = state.chunk(2)
                i, f, g, o = (given + h @ layer.hidden_weight).chunk(4)
                c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
                state = torch.cat([h, c])
            else:
                r, z, n = given.chunk(3)
                hr, hz, hn = (state @ layer.hidden_weight + layer.hidden_bias).chunk(3)
                r, z = (r + hr).sigmoid(), (z + hz).sigmoid()
                state = h = (1 - z) * (n + r * hn).tanh() + z * state
            outputs.append(h)
        x = torch.stack(outputs)
    return x


def linear_recurrence(a, b):
    h, states = torch.zeros_like(b[0]), []
    for decay, new in zip(a.expand_as(b), b, strict=True):
        h = decay * h + new
        states.append(h)
    return torch.stack(states)


def mingru(memory, x):
    for gate, candidate, output in zip(
        memory.gates, memory.candidates, memory.outputs, strict=True
    ):
        z = dense(gate, x, torch.sigmoid)
        h = linear_recurrence(1 - z, z * dense(candidate, x))
        x = dense(output, torch.cat([h, x], 1), torch.tanh)
    return x


def lru(memory, x):
    for layer in memory.layers:
        decay = torch.exp(-layer.nu.exp() + 1j * layer.theta.exp())
        written = dense(layer.write, x)
        h = linear_recurrence(decay, layer.gamma[:, 0] * (written[:, ::2] + 1j * written[:, 1::2]))
        y = dense(layer.mix, torch.cat([torch.view_as_real(h).flatten(1), x], 1), torch.tanh)
        x = dense(layer.value, y) * dense(layer.gate, y, torch.sigmoid)
    return x


def ffm(memory, x):
    u = dense(memory.value, x) * dense(memory.input_gate, x, torch.sigmoid)
    decay = torch.exp(-memory.alpha.abs()[:, None] + 1j * memory.omega)
    traces = linear_recurrence(decay, u[:, :, None] * torch.ones_like(decay))
    z = dense(memory.mix, torch.view_as_real(traces).flatten(1))
    gate = dense(memory.output_gate, x, torch.sigmoid)
    return functional.layer_norm(z, z.shape[1:]) * gate + dense(memory.skip, x) * (1 - gate)


def attention(memory, x):
    def gate(module, x, y):
        r = dense(module.reset, torch.cat([y, x], 1), torch.sigmoid)
        z = dense(module.update, torch.cat([y, x], 1), torch.sigmoid)
        return (1 - z) * x + z * dense(module.candidate, torch.cat([y, r * x], 1), torch.tanh)

    x = x if isinstance(memory.embed, torch.nn.Identity) else dense(memory.embed, x)
    steps = torch.arange(len(x), device=x.device)
    ago = steps[:, None] - steps
    angles = ago[..., None] * 10_000 ** -(torch.arange(16, device=x.device).double() / 16)
    relative = torch.cat([angles.cos(), -angles.sin()], -1).to(x)
    hidden = (ago < 0) | (ago > (math.inf if memory.past is None else memory.past))
    for layer in memory.layers:
        m, heads = functional.layer_norm(x, x.shape[1:]), []
        for head, q in enumerate(dense(layer.query, m).chunk(len(layer.key), 1)):
            keys, values = m @ layer.key[head].T, m @ layer.value[head]
            places = relative @ layer.position[head].T
            scores = (q + layer.u[head]) @ keys.T
            scores = scores + torch.einsum("id,ijd->ij", q + layer.v[head], places)
            heads.append(
                (scores / q.shape[1] ** 0.5).masked_fill(hidden, -math.inf).softmax(1) @ values
            )
        x = gate(layer.attention_gate, x, dense(layer.merge, torch.cat(heads, 1), torch.relu))
        y = dense(layer.out, dense(layer.hidden, layer.norm(x), torch.relu), torch.relu)
        x = gate(layer.feed_gate, x, y)
    return x


def graph(memory, x, edges, seen=None, metric="euclidean"):
    """`seen: [T, F]` is what the distance rules compare."""
    fixed, learned = x.new_zeros(len(x), len(x)), x.new_zeros(len(x), len(x))
    for t in range(1, len(x)):
        for name, _, number in (rule.partition(":") for rule in edges):
            if name in ("nearest", "radius"):
                gaps = (seen[:t] - seen[t]).norm(dim=1)
                if metric == "cosine":
                    gaps = 1 - functional.cosine_similarity(seen[:t], seen[t, None])
                near = gaps < float(number) if name == "radius" else gaps.argsort()[: int(number)]
                fixed[t, :t][near] = 1
            elif name in ("topk", "salient"):
                rule = next(r for r in memory.rules if type(r).__name__.lower() == name)
                scores = x[:t] @ (dense(rule.query, x[t]) if name == "topk" else rule.salience)
                top = scores.topk(min(int(number), t))
                learned[t, top.indices] += top.values.softmax(0)
            elif name == "back":
                fixed[t, t - int(number) : t - int(number) + 1] += t >= int(number)
            else:
                fixed[t, : 1 if name == "first" else t] = 1
    fixed = fixed.clamp(max=1)
    if memory.aggregate == "mean":
        fixed = fixed / fixed.sum(1, keepdim=True).clamp(min=1)
    for layer in memory.layers:
        x = dense(layer, torch.cat([x, (fixed + learned) @ x], 1), torch.tanh)
    return x
