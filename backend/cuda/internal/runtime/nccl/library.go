package nccl

import (
	"fmt"
	"math"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/runtime/dl"
)

var api struct {
	version, errorString, lastError, asyncError         dl.Func
	uniqueID, initRank, split, abort, finalize, destroy dl.Func
	allReduce, allGather, reduceScatter, send, receive  dl.Func
	groupStart, groupEnd, flush                         dl.Func
}

var libraryPath string

var load = sync.OnceValue(func() error {
	lib, err := dl.Open(dl.Spec{
		Title: "NCCL", Files: []string{"libnccl.so.2"},
		Install: "Install version 2.23 or later, as with `pip install nvidia-nccl-cu12` or `conda install -c conda-forge nccl`",
		Accept:  bind,
	})
	if err == nil {
		libraryPath = lib.Path
	}
	return err
})

func bind(lib *dl.Library) error {
	return lib.Bind(map[string]*dl.Func{
		"ncclGetVersion":        &api.version,
		"ncclGetErrorString":    &api.errorString,
		"ncclGetLastError":      &api.lastError,
		"ncclCommGetAsyncError": &api.asyncError,
		"ncclGetUniqueId":       &api.uniqueID,
		// ncclCommInitRank takes the id by value, which a call with integer arguments cannot pass.
		"ncclCommInitRankScalable": &api.initRank,
		"ncclCommSplit":            &api.split,
		"ncclCommAbort":            &api.abort,
		"ncclCommFinalize":         &api.finalize,
		"ncclCommDestroy":          &api.destroy,
		"ncclAllReduce":            &api.allReduce,
		"ncclAllGather":            &api.allGather,
		"ncclReduceScatter":        &api.reduceScatter,
		"ncclSend":                 &api.send,
		"ncclRecv":                 &api.receive,
		"ncclGroupStart":           &api.groupStart,
		"ncclGroupEnd":             &api.groupEnd,
		"fflush":                   &api.flush, // of the C library that NCCL links
	})
}

// Version says which library was found.
func Version() (string, error) {
	if err := load(); err != nil {
		return "", err
	}
	var v int32
	err := call(&api.version, uintptr(unsafe.Pointer(&v)))
	return fmt.Sprintf("%d.%d.%d, %s", v/10000, v/100%100, v%100, libraryPath), err
}

// flushLog writes out what NCCL_DEBUG has left in C's buffers, which Go does not do at exit.
func flushLog() { api.flush.Call(0) }

// failure describes an ncclResult_t other than success.
func failure(code int32) error {
	flushLog()
	text := dl.GoString(api.errorString.Call(uintptr(code)))
	if last := dl.GoString(api.lastError.Call(0)); last != "" {
		text += ": " + last
	}
	return fmt.Errorf("NCCL error %d, %s", code, text)
}

// inProgress is the ncclResult_t of work that goes on in one of the library's threads.
const inProgress = 7

// call begins an operation, which may be in progress when it returns.
//
//go:uintptrescapes
func call(f *dl.Func, args ...uintptr) error {
	if code := int32(f.Call(args...)); code != 0 && code != inProgress {
		return fmt.Errorf("%s: %w", f.Name, failure(code))
	}
	return nil
}

// config is ncclConfig_t as of version 2.23. The library gives later fields their defaults.
type config struct {
	size                                       uintptr
	magic, version                             uint32
	blocking, cgaClusterSize, minCTAs, maxCTAs int32
	netName                                    *byte
	splitShare, trafficClass                   int32 // the second lay in the padding until 2.26
}

// nonBlocking sets nothing else.
func nonBlocking() *config {
	const unset = math.MinInt32
	return &config{
		size: unsafe.Sizeof(config{}), magic: 0xcafebeef, version: 22304, blocking: 0,
		cgaClusterSize: unset, minCTAs: unset, maxCTAs: unset, splitShare: unset, trafficClass: unset,
	}
}
