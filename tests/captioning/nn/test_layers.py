import torch
from torch import nn

from captioning.nn import DynamicMixtureAttention, RegionBERT

MASK = torch.tensor([[True, True, True, True], [True, False, True, False]])


def plain_summary(query, regions, projection, heads):
    key, value = projection(regions).chunk(2, -1)
    parts = []
    for q, k, v in zip(
        query.chunk(heads), key.chunk(heads, -1), value.chunk(heads, -1), strict=True
    ):
        weights = [(row @ q / len(q) ** 0.5).exp() for row in k]
        parts.append(sum(w * row for w, row in zip(weights, v, strict=True)) / sum(weights))
    return torch.cat(parts)


def test_dma_equals_the_equations():
    dma = DynamicMixtureAttention(8, heads=2)
    h, explicit, implicit = torch.randn(2, 3, 8), torch.randn(2, 4, 8), torch.randn(2, 4, 8)
    output = dma(h, explicit, implicit, MASK)
    torch.testing.assert_close(dma(h, explicit, implicit, MASK.float()), output)
    for b in range(2):
        for t in range(3):
            for_x, for_m = dma.queries(h[b, t]).chunk(2)
            x = plain_summary(for_x, explicit[b, MASK[b]], dma.explicit_kv, 2)
            m = plain_summary(for_m, implicit[b, MASK[b]], dma.implicit_kv, 2)
            g = dma.gate(torch.cat([x, m, h[b, t]])).sigmoid()
            torch.testing.assert_close(output[b, t], g * x + (1 - g) * m)


def test_region_bert_equals_torchs_post_norm_encoder():
    bert = RegionBERT(5, 8, num_layers=2, heads=2).eval()
    x, pos = torch.randn(2, 4, 5), torch.rand(2, 4, 6)
    z = bert.norm(bert.feature(x) + bert.position(pos))
    for block in bert.blocks:
        layer = nn.TransformerEncoderLayer(8, 2, 32, dropout=0, batch_first=True)
        attention = layer.self_attn
        attention.in_proj_weight, attention.in_proj_bias = block.qkv.weight, block.qkv.bias
        attention.out_proj, (layer.linear1, _, layer.linear2) = block.out, block.feed_forward
        z = layer(z, src_key_padding_mask=~MASK)
    torch.testing.assert_close(bert(x, pos, MASK)[MASK], z[MASK])
    torch.testing.assert_close(bert(x, pos)[0], z[0])
