//! Arrays as they cross the C boundary, and the checked views that ops use.

use crate::{Result, element::Scalar, program::Program};
use std::ops::Range;

/// An array has `rows` rows of `width` elements, which start `stride` elements apart.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Array {
    pub data: *mut u8,
    pub dtype: u32,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
}

/// A view is an array of known type. Its memory outlives it, and only the running op touches that memory.
#[derive(Clone, Copy)]
pub struct View<T> {
    data: *mut T,
    pub rows: usize,
    pub width: usize,
    stride: usize,
}

// SAFETY: a view is a pointer to plain numbers. Writing takes `row_mut` or `as_ptr`, whose callers
// answer for exclusive access.
unsafe impl<T: Scalar> Send for View<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Scalar> Sync for View<T> {}

impl<T> View<T> {
    #[inline(always)]
    pub fn row(&self, index: usize) -> &[T] {
        // SAFETY: `row_ptr` checks the index, and the memory is alive by the type's invariant.
        unsafe { std::slice::from_raw_parts(self.row_ptr(index), self.width) }
    }

    /// # Safety
    /// Nothing else may touch these elements while the slice lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads share a view and write disjoint parts")]
    pub unsafe fn part_mut(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        assert!(columns.start <= columns.end && columns.end <= self.width);
        // SAFETY: the range was just checked, and the caller promises exclusive access.
        unsafe { std::slice::from_raw_parts_mut(self.row_ptr(row).add(columns.start), columns.len()) }
    }

    /// # Safety
    /// As for [`Self::part_mut`].
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "threads share a view and write disjoint parts")]
    pub unsafe fn row_mut(&self, row: usize) -> &mut [T] {
        // SAFETY: the caller makes the same promise.
        unsafe { self.part_mut(row, 0..self.width) }
    }

    #[inline(always)]
    pub fn row_ptr(&self, index: usize) -> *mut T {
        assert!(index < self.rows);
        self.data.wrapping_add(index * self.stride)
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows <= 1 || self.stride == self.width
    }

    fn bytes(&self) -> Range<usize> {
        let elements = if self.rows == 0 { 0 } else { (self.rows - 1) * self.stride + self.width };
        self.data.addr()..self.data.addr() + elements * size_of::<T>()
    }
}

/// An op's builder takes these arguments in order. No array that the op writes may overlap another.
pub struct Arguments<'a> {
    arrays: &'a [Array],
    numbers: &'a [f64],
    pub programs: Vec<Program>,
    written: Vec<Range<usize>>,
    read: Vec<Range<usize>>,
    /// This is the maximum number of rows that the op can run on.
    pub capacity: usize,
}

impl<'a> Arguments<'a> {
    /// # Safety
    /// Each array must describe memory that stays valid as long as the op built from it, and that
    /// nothing else touches while that op runs.
    pub unsafe fn new(arrays: &'a [Array], numbers: &'a [f64], programs: Vec<Program>) -> Self {
        Self { arrays, numbers, programs, written: Vec::new(), read: Vec::new(), capacity: usize::MAX }
    }

    /// Takes an array that the op writes, with a row for each row of the step.
    pub fn output<T: Scalar>(&mut self) -> Result<View<T>> {
        let view = self.state()?;
        self.capacity = self.capacity.min(view.rows);
        Ok(view)
    }

    /// Takes an array that the op reads, with a row for each row of the step.
    pub fn input<T: Scalar>(&mut self, width: Option<usize>) -> Result<View<T>> {
        let view = self.table(width)?;
        self.capacity = self.capacity.min(view.rows);
        Ok(view)
    }

    /// Takes an array that the op writes, whose rows are not the step's: a KV cache, for example.
    pub fn state<T: Scalar>(&mut self) -> Result<View<T>> {
        let view = self.take::<T>()?;
        require!(!overlaps(&self.read, view.bytes()), "an output overlaps an input");
        self.written.push(view.bytes());
        Ok(view)
    }

    /// Takes an array that the op reads, whose rows are not the step's: a weight, for example.
    pub fn table<T: Scalar>(&mut self, width: Option<usize>) -> Result<View<T>> {
        let view = self.take::<T>()?;
        let expected = width.unwrap_or(view.width);
        require!(view.width == expected, "an array is {} wide, not {expected}", view.width);
        self.read.push(view.bytes());
        Ok(view)
    }

    /// Works as [`Self::table`] if the next array has this type, and otherwise takes nothing.
    pub fn optional<T: Scalar>(&mut self, width: Option<usize>) -> Result<Option<View<T>>> {
        (self.next_dtype() == Some(T::CODE)).then(|| self.table(width)).transpose()
    }

    pub fn next_dtype(&self) -> Option<u32> {
        self.arrays.first().map(|array| array.dtype)
    }

    pub fn number(&mut self) -> Result<f64> {
        self.numbers.split_off_first().copied().ok_or_else(|| "a number is missing".into())
    }

    pub fn count(&mut self) -> Result<usize> {
        let number = self.number()?;
        require!(number == f64::from(number as u32), "{number} is not a count");
        Ok(number as usize)
    }

    pub fn flag(&mut self) -> Result<bool> {
        Ok(self.count()? != 0)
    }

    pub fn finish(&self) -> Result<()> {
        let all_taken = self.arrays.is_empty() && self.numbers.is_empty() && self.programs.is_empty();
        require!(all_taken, "too many arguments");
        Ok(())
    }

    fn take<T: Scalar>(&mut self) -> Result<View<T>> {
        let &Array { data, dtype, rows, width, stride } =
            self.arrays.split_off_first().ok_or("an array is missing")?;
        let view = View { data: data.cast::<T>(), rows, width, stride };
        require!(dtype == T::CODE, "an array has type {dtype}, not {}", T::CODE);
        require!(!data.is_null() && view.data.is_aligned(), "an array is null or misaligned");
        require!(rows > 0 && width > 0, "an array is empty");
        require!(rows == 1 || stride >= width, "an array's rows overlap");
        require!(!overlaps(&self.written, view.bytes()), "an array overlaps an output");
        Ok(view)
    }
}

fn overlaps(others: &[Range<usize>], bytes: Range<usize>) -> bool {
    others.iter().any(|other| other.start < bytes.end && bytes.start < other.end)
}
