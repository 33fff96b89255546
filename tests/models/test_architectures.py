import pytest
import tiny_architectures

UNLIKE = [
    "falcon",  # a subclass of Linear
    "llama4_text",  # all experts in one batched product
    "jetmoe",  # experts in attention
    "gpt_oss",  # experts with biases
    "mamba",  # a parent that multiplies by its layer's weight
    "xlnet",  # einsum with bare parameters
    "t5",  # an encoder and a decoder, and a parent that asks for its layer's type
    "wavlm",  # torch's attention function, and a normalised convolution
    "whisper",
    "swin",
    "mobilenet_v2",
    "siglip",  # two towers, and torch's attention module
]


@pytest.mark.parametrize("model_type", UNLIKE)
def test_an_architecture_equals_its_original_reloads_exports_and_generates(model_type, tmp_path):
    original, batch = tiny_architectures.build(model_type)
    share, done = tiny_architectures.check(original, batch, tmp_path)
    assert share > 0.9
    assert done == (["exports", "generates"] if original.can_generate() else ["exports"])
