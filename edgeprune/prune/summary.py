"""What pruning did to a network, layer by layer and in a few sentences."""

from edgeprune.network.core import Network, op_name, tensor_of
from edgeprune.network.layers import layer_name, producers_of, weight_of, widths_of
from edgeprune.prune.activations import SMOOTH
from edgeprune.prune.channels import analyse
from edgeprune.prune.factoring import FIRST_FACTOR
from edgeprune.prune.resolution import working_size
from edgeprune.prune.stems import patch_of, site_of
from edgeprune.prune.tokens import pooling_of
from edgeprune.prune.widening import with_output_projections
from edgeprune.recipe import Recipe
from edgeprune.records import Layer


def layers(dense: Network, pruned: Network) -> list[Layer]:
    frozen = analyse(with_output_projections(dense)).frozen
    after = {layer_name(node): node for node in producers_of(pruned)}
    found = {}
    for node in producers_of(dense):
        name, now = layer_name(node), after.get(layer_name(node))
        before, left = widths_of(node), widths_of(now) if now else (0, 0)
        factor = after.get(name + FIRST_FACTOR)
        found[name] = Layer(
            name=name,
            width_before=before[1],
            width_after=left[1],
            inputs_before=before[0],
            inputs_after=widths_of(factor)[0] if factor else left[0],
            rank=left[0] if factor else None,
            sparsity=float((tensor_of(pruned, weight_of(now)) == 0).float().mean()) if now else 0,
            frozen=frozen.get(name),
        )
    return list(found.values())


def notes(recipe: Recipe, dense: Network, pruned: Network) -> list[str]:
    notes = []
    size = working_size(pruned)
    if (patch := patch_of(pruned)) and (site := site_of(dense)):
        size = site.working_size(size, patch)
        notes.append(
            f"Three thin layers, which read patches of {patch}x{patch} pixels, replace "
            f"{', '.join(site.layers)}. --exclude with one of those names forbids that."
        )
    if size != working_size(dense):
        notes.append(f"Inside, the model works at {size[0]}x{size[1]}; --no-resize forbids that.")
    if pooling := pooling_of(pruned):
        later = next((layer_name(node) for node in producers_of(pruned) if node > pooling), "the output")
        notes.append(f"From {later} on, each 2x2 patch tokens are pooled into one.")
    names = [
        {node.name for node in net.graph.nodes if op_name(node) in kinds}
        for net, kinds in ((dense, SMOOTH), (pruned, ["relu"]))
    ]
    if swapped := len(names[0] & names[1]):
        notes.append(
            f"{swapped} of {len(names[0])} smooth activations were replaced by ReLU, which is quicker."
        )
    if isinstance(recipe.sparsity, float) and recipe.sparsity:
        notes.append("Unstructured zeros make the file compress better. They do not make this target faster.")
    return notes
