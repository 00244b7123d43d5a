import itertools
import json

import keras
import numpy as np
import pytest

from keras_notes.layers import LSTMP, Fusion, KeyLSTMP, LSTMPCell

INPUTS = np.random.default_rng(0).normal(size=(2, 7, 5)).astype("float32")


def compute_reference_outputs(weights, x):
    """Compute the LSTMP output sequence in NumPy, by equation 13 of the LSTMP paper."""
    kernel, recurrent_kernel, bias, *projection = weights
    recurrent_output, cell_state = np.zeros((len(x), len(recurrent_kernel))), np.zeros((len(x), len(bias) // 3))
    outputs = []
    for step in range(x.shape[1]):
        input_gate, output_gate, candidate = np.split(
            x[:, step] @ kernel + recurrent_output @ recurrent_kernel + bias, 3, axis=1
        )
        input_gate, output_gate, candidate = (
            1 / (1 + np.exp(-input_gate)),
            1 / (1 + np.exp(-output_gate)),
            np.tanh(candidate),
        )
        cell_state = (1 - input_gate) * cell_state + input_gate * candidate
        recurrent_output = (output_gate * cell_state) @ projection[0] if projection else output_gate * cell_state
        outputs.append(recurrent_output)
    return np.stack(outputs, axis=1)


def randomise_weights(layer):
    layer(INPUTS)
    rng = np.random.default_rng(1)
    layer.set_weights([rng.normal(0, 0.5, weight.shape) for weight in layer.get_weights()])
    return layer


def build_rnn_with_cell(units, projection_units, **options):
    rnn_options = {
        name: options.pop(name) for name in ("return_sequences", "return_state", "stateful") & options.keys()
    }
    return keras.layers.RNN(LSTMPCell(units, projection_units, **options), **rnn_options)


parametrize_layer_builders = pytest.mark.parametrize("build_layer", [LSTMP, build_rnn_with_cell])


def approx_array(expected):
    return pytest.approx(np.asarray(expected), abs=1e-5)


@parametrize_layer_builders
@pytest.mark.parametrize("projection_units", [None, 3, 9])
def test_output_matches_equation_13(build_layer, projection_units):
    layer = randomise_weights(build_layer(6, projection_units, return_sequences=True))
    assert layer(INPUTS).numpy() == approx_array(compute_reference_outputs(layer.get_weights(), INPUTS))


@pytest.mark.parametrize("projection_units", [None, 20])
def test_weight_counts_match_equations_8_and_11(projection_units):
    input_size, cell_count, output_size = 257, 80, 9
    model = keras.Sequential(
        [keras.Input((None, input_size)), LSTMP(cell_count, projection_units), keras.layers.Dense(output_size)]
    )
    expected = 3 * input_size * cell_count + (
        projection_units * (4 * cell_count + output_size)
        if projection_units
        else 3 * cell_count * cell_count + output_size * cell_count
    )
    assert sum(weight.size for weight in model.get_weights() if weight.ndim == 2) == expected


@parametrize_layer_builders
def test_masked_steps_are_skipped(build_layer):
    layer = randomise_weights(build_layer(6, 3))
    mask = np.array([[1, 0, 1, 1, 0, 0, 0], [1] * 7], bool)
    expected = [
        compute_reference_outputs(layer.get_weights(), x[step_mask][None])[0, -1]
        for x, step_mask in zip(INPUTS, mask, strict=True)
    ]
    assert keras.Sequential([keras.layers.Masking(), layer])(INPUTS * mask[..., None]).numpy() == approx_array(expected)


@parametrize_layer_builders
def test_returned_state_resumes_sequence(build_layer):
    layer = randomise_weights(build_layer(6, 3, return_state=True))
    _, *state = layer(INPUTS[:, :4])
    assert [tensor.shape for tensor in state] == [(2, 3), (2, 6)]
    assert layer(INPUTS[:, 4:], initial_state=state)[0].numpy() == approx_array(layer(INPUTS)[0])


@parametrize_layer_builders
def test_stateful_layer_keeps_state_between_calls(build_layer):
    layer = randomise_weights(build_layer(6, 3, stateful=True))
    layer.reset_state()
    layer(INPUTS[:, :4])
    assert layer(INPUTS[:, 4:]).numpy() == approx_array(compute_reference_outputs(layer.get_weights(), INPUTS)[:, -1])


def test_stacked_cells_match_reference():
    layer = randomise_weights(keras.layers.RNN([LSTMPCell(6, 3), LSTMPCell(4)], return_sequences=True))
    weights = layer.get_weights()
    assert layer(INPUTS).numpy() == approx_array(
        compute_reference_outputs(weights[4:], compute_reference_outputs(weights[:4], INPUTS))
    )


@parametrize_layer_builders
def test_bidirectional_layer_matches_reference_after_reload(build_layer, tmp_path):
    layer = randomise_weights(keras.layers.Bidirectional(build_layer(6, 3, return_sequences=True)))
    weights = layer.get_weights()
    expected = np.concatenate(
        [
            compute_reference_outputs(weights[:4], INPUTS),
            compute_reference_outputs(weights[4:], INPUTS[:, ::-1])[:, ::-1],
        ],
        axis=-1,
    )
    keras.Sequential([keras.Input((None, 5)), layer]).save(tmp_path / "m.keras")
    assert keras.saving.load_model(tmp_path / "m.keras")(INPUTS).numpy() == approx_array(expected)


def test_sizes_must_be_positive():
    with pytest.raises(ValueError, match="projection_units=0"):
        LSTMP(4, 0)


def test_uncoupled_forget_gate_with_negated_input_gate_weights_matches_coupled_gate():
    x = np.random.default_rng(0).normal(size=(2, 9, 5)).astype("float32")
    coupled_layer, uncoupled_layer = (
        LSTMP(4, 3, coupled=is_coupled, return_sequences=True) for is_coupled in (True, False)
    )
    expected = coupled_layer(x).numpy()
    uncoupled_layer.build(x.shape)
    *gate_weights, projection = coupled_layer.get_weights()
    uncoupled_layer.set_weights(
        [*(np.concatenate([weights, -weights[..., :4]], axis=-1) for weights in gate_weights), projection]
    )
    assert uncoupled_layer(x).numpy() == pytest.approx(expected, abs=1e-5)


def test_default_weights_keep_their_order_and_seeded_values():
    keras.utils.set_random_seed(0)
    layer = LSTMP(6, 3)
    layer.build(INPUTS.shape)
    keras.utils.set_random_seed(0)
    initializers = {"kernel": "glorot_uniform", "recurrent_kernel": "orthogonal", "bias": "zeros"}
    initializers["projection"] = "glorot_uniform"
    assert [variable.name for variable in layer.variables] == list(initializers)
    for weight, name in zip(layer.get_weights(), initializers.values(), strict=True):
        assert np.array_equal(weight, keras.initializers.get(name)(weight.shape))


@parametrize_layer_builders
@pytest.mark.parametrize(("index", "prefix"), list(enumerate(["kernel", "recurrent", "bias", "projection"])))
def test_initializer_regularizer_and_constraint_apply_to_one_weight_after_reload(build_layer, index, prefix):
    options = {"initializer": keras.initializers.Constant(-2), "regularizer": "l1", "constraint": "non_neg"}
    layer = build_layer(6, 3, **{f"{prefix}_{key}": value for key, value in options.items()})
    layer = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    layer.build(INPUTS.shape)
    weight = layer.weights[index]
    assert (weight.numpy() == -2).all()
    assert [float(loss) for loss in layer.losses] == pytest.approx([0.01 * 2 * np.prod(weight.shape)])
    assert [variable.constraint is not None for variable in layer.weights] == [i == index for i in range(4)]


@parametrize_layer_builders
@pytest.mark.parametrize(("option", "index"), [("dropout", 0), ("recurrent_dropout", 1)])
def test_dropout_applies_one_mask_to_all_steps_in_training_only(build_layer, option, index):
    layer = randomise_weights(build_layer(6, 3, return_sequences=True, seed=0, **{option: 0.5}))
    weights, x = layer.get_weights(), INPUTS[:1]
    assert layer(x).numpy() == approx_array(compute_reference_outputs(weights, x))
    outputs_by_mask = {}
    for mask in itertools.product([0, 2], repeat=len(weights[index])):
        masked_weights = [w * np.array(mask)[:, None] if i == index else w for i, w in enumerate(weights)]
        outputs_by_mask[mask] = compute_reference_outputs(masked_weights, x)
    masks = []
    for _ in range(3):
        outputs = layer(x, training=True).numpy()
        masks += [mask for mask, expected in outputs_by_mask.items() if np.allclose(outputs, expected, atol=1e-5)]
    assert len(masks) == 3
    assert len(set(masks)) > 1


def test_dropout_rate_must_be_below_one():
    with pytest.raises(ValueError, match="recurrent_dropout=10"):
        LSTMP(4, recurrent_dropout=10)


def test_key_lstmp_skips_masked_steps():
    layer, x = KeyLSTMP(4, 2), np.stack([INPUTS, -INPUTS, 2 * INPUTS], axis=2)
    x[0, 1:3, 1] = 0
    outputs = layer(keras.layers.Masking()(x))
    assert outputs.numpy()[0, 3:, 1] == approx_array(layer(x[:1, [0, 3, 4, 5, 6]])[0, 1:, 1])
    assert outputs.numpy()[1] == approx_array(layer(x)[1])
    assert np.array_equal(outputs._keras_mask, x.any(axis=-1))


@pytest.mark.parametrize("mode", ["stack", "average"])
@pytest.mark.parametrize("branch_type", [None, "layer", "model"])
@pytest.mark.filterwarnings("ignore:Layer 'sequential")  # Keras warns about any nested model, and passes the mask on
def test_fusion_passes_the_mask_on(mode, branch_type):
    branches = branch_type and [keras.layers.Dense(5, bias_initializer="ones") for _ in range(2)]
    branches = [keras.Sequential([layer]) for layer in branches] if branch_type == "model" else branches
    inputs = keras.Input((None, 5))
    fused = Fusion(branches, mode)([keras.layers.Masking()(inputs), keras.layers.Masking()(2 * inputs)])
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(fused))
    assert model(np.pad(INPUTS, [(0, 0), (0, 3), (0, 0)])).numpy() == approx_array(model(INPUTS))
