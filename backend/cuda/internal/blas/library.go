package blas

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/dl"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/driver"
)

var api struct {
	create, statusString, heuristic, matmul            dl.Func
	descCreate, descSet, layoutCreate, layoutSet       dl.Func
	preferenceCreate, preferenceSet, preferenceDestroy dl.Func
}

var load = sync.OnceValue(func() error {
	lib, err := dl.Open(dl.Spec{
		Title: "cuBLASLt", Files: driver.LibraryNames("libcublasLt"),
		Install: "Install the CUDA toolkit, or `pip install nvidia-cublas-cu12`, or `conda install -c conda-forge libcublas`",
	})
	if err != nil {
		return err
	}
	return lib.Bind(map[string]*dl.Func{
		"cublasLtCreate":                       &api.create,
		"cublasLtGetStatusString":              &api.statusString,
		"cublasLtMatmulAlgoGetHeuristic":       &api.heuristic,
		"cublasLtMatmul":                       &api.matmul,
		"cublasLtMatmulDescCreate":             &api.descCreate,
		"cublasLtMatmulDescSetAttribute":       &api.descSet,
		"cublasLtMatrixLayoutCreate":           &api.layoutCreate,
		"cublasLtMatrixLayoutSetAttribute":     &api.layoutSet,
		"cublasLtMatmulPreferenceCreate":       &api.preferenceCreate,
		"cublasLtMatmulPreferenceSetAttribute": &api.preferenceSet,
		"cublasLtMatmulPreferenceDestroy":      &api.preferenceDestroy,
	})
})

// Available says why the library cannot be used, or returns nil.
func Available() error { return load() }

// status is a cublasStatus_t other than success.
type status int32

const notSupported status = 15

func (s status) Error() string { return dl.GoString(api.statusString.Call(uintptr(s))) }

//go:uintptrescapes
func call(f *dl.Func, args ...uintptr) error {
	if code := status(f.Call(args...)); code != 0 {
		return fmt.Errorf("%s: %w", f.Name, code)
	}
	return nil
}

// set gives an attribute of a descriptor a value, which must have the attribute's own size.
func set[T int32 | int64](setter *dl.Func, descriptor, attribute uintptr, value T) error {
	return call(setter, descriptor, attribute, uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value))
}
