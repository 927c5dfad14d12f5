import onnx


def get_output_types(model):
    """The element type of each node's first output, by node name, from ONNX's strict inference."""
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    types = {
        value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)
    }
    return {node.name: types[node.output[0]] for node in graph.node}
