/* Error counters, topology and events. They answer only where STANDIN_NOTES is set, whose words are:
 * lost, dead_link, limit_w, reasons, tenant, ecc, old_ecc, remap_pending, remap_failed, xid, closed,
 * generation, max_generation, width, nvlinks, recoveries (-1: unreadable), temperature_c, power_w, clock_mhz
 */
#define OPEN if (!getenv("STANDIN_NOTES") || noted("closed", gpus)) return NVML_ERROR_NOT_SUPPORTED;

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t g, nvmlMemoryErrorType_t type, nvmlEccCounterType_t counter,
                                         unsigned long long *out) {
    OPEN
    long old = counter == NVML_AGGREGATE_ECC ? noted("old_ecc", g) : 0;
    *out = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED ? old + noted("ecc", g) : 0;
    return 0;
}
nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t g, unsigned *corrected, unsigned *uncorrected,
                                       unsigned *pending, unsigned *failed) {
    OPEN
    *corrected = 0, *uncorrected = noted("old_ecc", g);
    *pending = noted("remap_pending", g), *failed = noted("remap_failed", g);
    return 0;
}
nvmlReturn_t nvmlDeviceGetPowerManagementDefaultLimit(nvmlDevice_t g, unsigned *out) { OPEN *out = 700000; return 0; }
nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuP2PCapsIndex_t kind, nvmlGpuP2PStatus_t *out) {
    OPEN
    *out = (a->major == 9 || noted("nvlinks", a)) && kind == NVML_P2P_CAPS_INDEX_NVLINK ? NVML_P2P_STATUS_OK : NVML_P2P_STATUS_NOT_SUPPORTED;
    return 0;
}
nvmlReturn_t nvmlDeviceGetTopologyCommonAncestor(nvmlDevice_t a, nvmlDevice_t b, nvmlGpuTopologyLevel_t *out) {
    OPEN *out = NVML_TOPOLOGY_SYSTEM;
    return 0;
}

static nvmlDevice_t listened;
nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t *out) { OPEN return 0; }
nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t g, unsigned long long types, nvmlEventSet_t set) {
    listened = g;
    return types == nvmlEventTypeXidCriticalError ? 0 : NVML_ERROR_INVALID_ARGUMENT;
}
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t *out, unsigned ms) {
    static long told;
    if (noted("xid", listened) == told) return NVML_ERROR_TIMEOUT;
    out->eventData = told = noted("xid", listened);
    return 0;
}

/* As from Blackwell on: a link's recoveries are a field, and the older counter is absent. */
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t g, int count, nvmlFieldValue_t *fields) {
    OPEN
    for (nvmlFieldValue_t *field = fields; field < fields + count; field++) {
        int known = field->fieldId == NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS && noted("recoveries", g) >= 0;
        field->nvmlReturn = known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
        field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
        field->value.ullVal = field->scopeId == 2 ? noted("recoveries", g) : 0;
    }
    return 0;
}
