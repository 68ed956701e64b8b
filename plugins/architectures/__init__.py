from quickthaw import hookimpl


@hookimpl
def quickthaw_architectures() -> dict[str, str]:
    return {"llama": f"{__name__}.llama:Llama", "qwen2": f"{__name__}.qwen2:Qwen2"}
