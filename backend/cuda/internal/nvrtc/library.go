package nvrtc

import (
	"bytes"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/dl"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/driver"
)

// library is NVRTC itself.
type library struct {
	major, minor int32
	path         string
	identity     string // differs between builds of the compiler
	mendSignals  func() // its first compilation borrows SIGINT and SIGTERM

	version, errorString, create, destroy, compile dl.Func
	logSize, log, cubinSize, cubin                 dl.Func
}

var load = sync.OnceValues(func() (*library, error) {
	file, err := dl.Open(dl.Spec{
		Title: "NVRTC", Files: driver.LibraryNames("libnvrtc"), Needs: "libnvrtc-builtins.so.*",
		Install: "Install the CUDA toolkit, or `pip install nvidia-cuda-nvrtc-cu12`, or `conda install -c conda-forge cuda-nvrtc`",
	})
	if err != nil {
		return nil, err
	}
	l := &library{path: file.Path, mendSignals: dl.KeepSignals()}
	if err := file.Bind(map[string]*dl.Func{
		"nvrtcVersion": &l.version, "nvrtcGetErrorString": &l.errorString,
		"nvrtcCreateProgram": &l.create, "nvrtcDestroyProgram": &l.destroy, "nvrtcCompileProgram": &l.compile,
		"nvrtcGetProgramLogSize": &l.logSize, "nvrtcGetProgramLog": &l.log,
		"nvrtcGetCUBINSize": &l.cubinSize, "nvrtcGetCUBIN": &l.cubin,
	}); err != nil {
		return nil, err
	}
	if err := l.call(&l.version, uintptr(unsafe.Pointer(&l.major)), uintptr(unsafe.Pointer(&l.minor))); err != nil {
		return nil, err
	}
	l.identity = fmt.Sprint(l.major, ".", l.minor)
	if info, err := os.Stat(l.path); err == nil { // the size tells patch releases apart, which nvrtcVersion does not
		l.identity += fmt.Sprint(" ", info.Size())
	}
	return l, nil
})

//go:uintptrescapes
func (l *library) call(f *dl.Func, args ...uintptr) error {
	if code := int32(f.Call(args...)); code != 0 {
		return fmt.Errorf("%s: %s", f.Name, dl.GoString(l.errorString.Call(uintptr(code))))
	}
	return nil
}

func (l *library) flags(arch string) []string {
	flags := []string{"--gpu-architecture=" + arch, "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"}
	if l.major > 12 || l.minor >= 9 {
		flags = append(flags, "--no-cache") // a hit in NVRTC's own cache comes without ptxas's report
	}
	return flags
}

// build compiles source, which may include the given headers.
func (l *library) build(source string, headers []header, flags []string) (*Binary, error) {
	var names, texts, options []*byte
	for _, h := range headers {
		names, texts = append(names, dl.CString(h.name)), append(texts, dl.CString(h.text))
	}
	for _, flag := range flags {
		options = append(options, dl.CString(flag))
	}
	var program uintptr
	if err := l.call(&l.create, uintptr(unsafe.Pointer(&program)), uintptr(unsafe.Pointer(dl.CString(source))),
		uintptr(unsafe.Pointer(dl.CString("kernel.cu"))), uintptr(len(headers)),
		uintptr(unsafe.Pointer(unsafe.SliceData(texts))), uintptr(unsafe.Pointer(unsafe.SliceData(names)))); err != nil {
		return nil, err
	}
	defer func() { l.destroy.Call(uintptr(unsafe.Pointer(&program))) }()

	failure := l.call(&l.compile, program, uintptr(len(options)), uintptr(unsafe.Pointer(&options[0])))
	l.mendSignals()
	log, err := l.fetch(program, &l.logSize, &l.log)
	if err != nil {
		return nil, err
	}
	log = bytes.TrimRight(log, "\x00\n")
	if failure != nil {
		return nil, fmt.Errorf("NVRTC %d.%d: %w\n%s", l.major, l.minor, failure, log)
	}
	cubin, err := l.fetch(program, &l.cubinSize, &l.cubin)
	if err != nil {
		return nil, err
	}
	if len(cubin) == 0 {
		return nil, fmt.Errorf("NVRTC made no machine code with %v", flags)
	}
	return &Binary{Cubin: cubin, Log: string(log)}, nil
}

// fetch reads one of a program's results through its pair of functions.
func (l *library) fetch(program uintptr, size, get *dl.Func) ([]byte, error) {
	var n int
	if err := l.call(size, program, uintptr(unsafe.Pointer(&n))); err != nil || n == 0 {
		return nil, err
	}
	out := make([]byte, n)
	return out, l.call(get, program, uintptr(unsafe.Pointer(&out[0])))
}
