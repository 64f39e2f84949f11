// A stand-in for NVRTC 12.MINOR that knows sm_80, sm_90 and NEWEST, and compiles nothing.
int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = MINOR, 0; }
int nvrtcGetNumSupportedArchs(int* count) { return *count = 3, 0; }
int nvrtcGetSupportedArchs(int* archs) { return archs[0] = 80, archs[1] = 90, archs[2] = NEWEST, 0; }

#define UNUSED(name) int nvrtc##name(void) { return 1; }
UNUSED(GetErrorString) UNUSED(CreateProgram) UNUSED(DestroyProgram) UNUSED(CompileProgram)
UNUSED(GetProgramLogSize) UNUSED(GetProgramLog) UNUSED(GetCUBINSize) UNUSED(GetCUBIN)
