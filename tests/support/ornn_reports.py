"""Reports in the form of ornn-bench."""


def ornn_report(gpus=2, **changes):
    def best(tflops):
        return {"best": {"m": 4096, "n": 2048, "k": 1024, "tflops": tflops}}

    per_gpu = {f"gpu_{n}": {"bf16": best(891.3), "fp8_e4m3": best(1782.6)} for n in range(gpus)}
    metrics = {
        "compute": {"per_gpu": {**per_gpu, **changes}},
        "memory": {"nvbandwidth_results": {"device_local_copy": {"max": 2039.5}}},
        "interconnect": {"bus_bandwidth_summary": {"all_reduce_1gb": {"avg_busbw": 148.32}}},
    }
    return {
        "schema_version": "1.0.0",
        "report_id": "r-1",
        "created_at": "2026-01-02T03:04:05",
        "system_inventory": {
            "gpus": [{"name": "NVIDIA H100 80GB HBM3", "uuid": f"GPU-{n}"} for n in range(gpus)]
        },
        "sections": [{"name": n, "status": "completed", "metrics": m} for n, m in metrics.items()],
        "scores": {"ornn_i": 100.0, "ornn_t": 100.0, "qualification": "Premium"},
    }
