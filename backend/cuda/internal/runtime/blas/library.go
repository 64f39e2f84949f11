package blas

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
)

var api struct {
	version, create, statusString, heuristic, matmul   dl.Func
	descCreate, descSet, layoutCreate, layoutSet       dl.Func
	preferenceCreate, preferenceSet, preferenceDestroy dl.Func
	transformCreate, transform                         dl.Func
}

var libraryPath string

var load = sync.OnceValue(func() error {
	lib, err := dl.Open(dl.Spec{
		Title: "cuBLASLt", Files: driver.LibraryNames("libcublasLt"),
		Install: "Install the CUDA toolkit, or `pip install nvidia-cublas-cu12`, or `conda install -c conda-forge libcublas`",
		Accept:  bind,
	})
	if err == nil {
		libraryPath = lib.Path
	}
	return err
})

func bind(lib *dl.Library) error {
	return lib.Bind(map[string]*dl.Func{
		"cublasLtGetVersion":                   &api.version,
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
		"cublasLtMatrixTransformDescCreate":    &api.transformCreate,
		"cublasLtMatrixTransform":              &api.transform,
	})
}

// Version says which library was found.
func Version() (string, error) {
	if err := load(); err != nil {
		return "", err
	}
	v := api.version.Call()
	return fmt.Sprintf("%d.%d.%d, %s", v/10000, v/100%100, v%100, libraryPath), nil
}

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
