"""The fused LSTM and GRU cells in plain torch. The CPU has no such kernels."""

import torch


def lstm(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hidden + (0 if input_bias is None else input_bias + hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def lstm_backward(of_hidden, of_cell, cell, new_cell, gates, has_bias):
    of_hidden, of_cell = (0 if grad is None else grad for grad in (of_hidden, of_cell))
    i, f, g, o = gates.chunk(4, 1)
    of_cell = of_hidden * o * (1 - new_cell.tanh() ** 2) + of_cell
    of_i, of_f = of_cell * g * i * (1 - i), of_cell * cell * f * (1 - f)
    of_g, of_o = of_cell * i * (1 - g * g), of_hidden * new_cell.tanh() * o * (1 - o)
    of_gates = torch.cat([of_i, of_f, of_g, of_o], 1)
    return of_gates, of_cell * f, of_gates.sum(0) if has_bias else None


def gru(inputs, hidden, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hidden = inputs + input_bias, hidden + hidden_bias
    input_r, input_z, input_n = inputs.chunk(3, 1)
    hidden_r, hidden_z, hidden_n = hidden.chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (state - n), torch.cat([r, z, n, state, hidden_n], 1)


def gru_backward(grad, workspace, has_bias):
    r, z, n, state, hidden_n = workspace.chunk(5, 1)
    of_n, of_z = grad * (1 - z) * (1 - n * n), grad * (state - n) * z * (1 - z)
    of_r = of_n * hidden_n * r * (1 - r)
    of_gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return *of_gates, grad * z, *(part.sum(0) if has_bias else None for part in of_gates)


KERNELS = {
    "_thnn_fused_lstm_cell": lstm,
    "_thnn_fused_lstm_cell_backward_impl": lstm_backward,
    "_thnn_fused_gru_cell": gru,
    "_thnn_fused_gru_cell_backward": gru_backward,
}
