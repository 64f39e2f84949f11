package nvrtc

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/driver"
)

// The least version that is supported. Earlier ones cannot compile attention, or serialize the wgmma of joined GEMMs.
const leastMajor, leastMinor = 12, 4

// library is NVRTC itself.
type library struct {
	major, minor int32
	path         string
	identity     string // differs between builds of the compiler
	mendSignals  func() // its first compilation borrows SIGINT and SIGTERM

	version, errorString, create, destroy, compile dl.Func
	logSize, log, cubinSize, cubin                 dl.Func
	archCount, archs                               dl.Func
}

var libraries sync.Map // an architecture to func() (*library, error)

// load returns the compiler for an architecture, or for "" any that is supported.
func load(arch string) (*library, error) {
	entry, _ := libraries.LoadOrStore(arch, sync.OnceValues(func() (*library, error) { return find(arch) }))
	return entry.(func() (*library, error))()
}

// find returns the first NVRTC that is supported and knows arch.
func find(arch string) (*library, error) {
	var l *library
	if _, err := dl.Open(dl.Spec{
		Title: "NVRTC", Files: driver.LibraryNames("libnvrtc"), Needs: "libnvrtc-builtins.so.*",
		Install: "Install a recent CUDA toolkit, or `pip install --upgrade nvidia-cuda-nvrtc-cu12`, or `conda install -c conda-forge cuda-nvrtc`",
		Accept: func(file *dl.Library) error {
			l = &library{path: file.Path, mendSignals: dl.KeepSignals()}
			if err := l.bind(file); err != nil {
				return err
			}
			return l.serves(arch)
		},
	}); err != nil {
		return nil, err
	}
	l.identity = fmt.Sprint(l.major, ".", l.minor)
	if info, err := os.Stat(l.path); err == nil { // the size tells patch releases apart, which nvrtcVersion does not
		l.identity += fmt.Sprint(" ", info.Size())
	}
	return l, nil
}

func (l *library) bind(file *dl.Library) error {
	if err := file.Bind(map[string]*dl.Func{"nvrtcVersion": &l.version, "nvrtcGetErrorString": &l.errorString}); err != nil {
		return err
	}
	if err := l.call(&l.version, uintptr(unsafe.Pointer(&l.major)), uintptr(unsafe.Pointer(&l.minor))); err != nil {
		return err
	}
	if !l.atLeast(leastMajor, leastMinor) {
		return fmt.Errorf("is version %d.%d, and the kernels need %d.%d or later", l.major, l.minor, leastMajor, leastMinor)
	}
	return file.Bind(map[string]*dl.Func{
		"nvrtcGetNumSupportedArchs": &l.archCount, "nvrtcGetSupportedArchs": &l.archs,
		"nvrtcCreateProgram": &l.create, "nvrtcDestroyProgram": &l.destroy, "nvrtcCompileProgram": &l.compile,
		"nvrtcGetProgramLogSize": &l.logSize, "nvrtcGetProgramLog": &l.log,
		"nvrtcGetCUBINSize": &l.cubinSize, "nvrtcGetCUBIN": &l.cubin,
	})
}

func (l *library) atLeast(major, minor int32) bool {
	return l.major > major || l.major == major && l.minor >= minor
}

// serves says why the library cannot compile for arch, or returns nil.
func (l *library) serves(arch string) error {
	var count int32
	if err := l.call(&l.archCount, uintptr(unsafe.Pointer(&count))); err != nil || arch == "" {
		return err
	}
	known := make([]int32, count)
	if err := l.call(&l.archs, uintptr(unsafe.Pointer(unsafe.SliceData(known)))); err != nil {
		return err
	}
	if !slices.ContainsFunc(known, func(n int32) bool { return fmt.Sprint("sm_", n) == strings.TrimSuffix(arch, "a") }) {
		return fmt.Errorf("is version %d.%d, which does not know %s", l.major, l.minor, arch)
	}
	return nil
}

//go:uintptrescapes
func (l *library) call(f *dl.Func, args ...uintptr) error {
	if code := int32(f.Call(args...)); code != 0 {
		return fmt.Errorf("%s: %s", f.Name, dl.GoString(l.errorString.Call(uintptr(code))))
	}
	return nil
}

func (l *library) flags(arch string) []string {
	flags := []string{"--gpu-architecture=" + arch, "--std=c++20", "--device-as-default-execution-space", "--ptxas-options=-v"}
	if l.atLeast(12, 9) {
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
